// The requests and results of fused operations, to and from Python.
#pragma once

#include "bindings.h"
#include "nybble/outputs.h"

namespace nybble::python {

/// The arguments of Python's QuantizedTensor that follow the scheme.
nb::tuple parts(const Call& call, const QuantizedTensor& q);

/// From None or the name of a dtype, for a plain result alone, or from the tuple that `nybble.fused.Request` makes.
/// The caller's argument keeps the arrays alive.
OutputRequest request_from(nb::handle object);

/// The plain tensor, the `parts` of the two copies and the row sum, each None if absent.
nb::tuple wrap_outputs(const Call& call, const Outputs& outputs);

}  // namespace nybble::python
