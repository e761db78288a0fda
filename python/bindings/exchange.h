// Arrays of any element type, for users' kernels. `Array` is for those that nybble's own operations take.
#pragma once

#include "arrays.h"

namespace nybble::python {

/// What DLPack's C exchange says of a PyTorch tensor. Its shape and strides last only until Python runs again.
struct Exchanged {
  nb::dlpack::dltensor tensor;
  Device device;
};

/// Nothing if the type of `object` has no exchange table.
std::optional<Exchanged> exchange(const char* op, const char* name, nb::handle object);

/// Whether PyTorch has yet to apply a negation to `object`, which the exchange would drop.
bool is_lazily_negated(nb::handle object);

/// The stream on which the framework of `object`, which has an exchange table, queues work for a GPU.
void* current_stream_of(nb::handle object, int device);

}  // namespace nybble::python
