#pragma once

#include "arrays.h"
#include "nybble/quantized_tensor.h"

namespace nybble::python {

void bind_scheme(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_gemm(nb::module_& module);
void bind_recipe(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_cpu(nb::module_& module);

/// The C++ view of a Python `nybble.QuantizedTensor`, which keeps its parts as ordinary arrays.
class QuantizedArray {
 public:
  QuantizedArray(const char* op, nb::handle object);

  [[nodiscard]] const QuantizedTensor& tensor() const { return tensor_; }
  [[nodiscard]] const Array& data() const { return data_; }

 private:
  Array data_;
  Array scales_;
  OptionalArray global_;
  QuantizedTensor tensor_;
};

}  // namespace nybble::python
