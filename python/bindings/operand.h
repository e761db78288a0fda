#pragma once

#include "bindings.h"
#include "nybble/gemm.h"

namespace nybble::python {

/// A plain array or a `nybble.QuantizedTensor`, borrowed for one call.
class OperandArray {
 public:
  OperandArray(const char* op, const char* name, nb::handle object, bool is_quantized) {
    if (is_quantized) {
      quantized_.emplace(op, object);
    } else {
      plain_.emplace(op, name, object);
    }
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): the constructor sets one of the two.
  [[nodiscard]] Operand operand() const { return plain_ ? Operand(plain_->view()) : Operand(quantized_->tensor()); }
  [[nodiscard]] const Array& array() const { return plain_ ? *plain_ : quantized_->data(); }
  // NOLINTEND(bugprone-unchecked-optional-access)

 private:
  std::optional<Array> plain_;
  std::optional<QuantizedArray> quantized_;
};

}  // namespace nybble::python
