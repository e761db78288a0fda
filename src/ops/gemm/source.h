// An operand, made ready for a back end, from which jobs take matrices.
#pragma once

#include <list>

#include "core/gemm_call.h"

namespace nybble {

void check_operand(const char* op, const char* name, const Operand& x, const Context& ctx);

/// Hadamard transforms cancel if both operands have one along the sum. Otherwise they must be undone.
bool rotations_cancel(const Operand& a, const Operand& w);

/// The last two dimensions of `x`, at `index` of the others. A vector is one row.
Matrix matrix_at(const TensorView& x, Index index);

/// Holds whatever had to be made for the operand [..., lines, depth].
class GemmSource {
 public:
  GemmSource(const Context& ctx, const Operand& x, bool keep_rotation);

  /// Matrix `index` of the stack.
  [[nodiscard]] GemmOperand matrix(Index index) const;
  /// The whole stack as one matrix, if its layout allows that.
  [[nodiscard]] std::optional<GemmOperand> merged() const;
  /// Some lines of a single matrix.
  GemmOperand lines(Index first, Index count);
  /// Gives a plain operand memory of its own, in row-major order.
  void copy();

  /// Null if it is quantized.
  [[nodiscard]] const TensorView* plain() const { return q_ == nullptr ? &plain_ : nullptr; }

 private:
  void decode();
  [[nodiscard]] GemmOperand part_of(const QuantizedTensor& q, Index part, Index parts) const;

  const Context& ctx_;
  Tensor plain_;
  const QuantizedTensor* q_;
  bool transposed_;
  std::list<QuantizedTensor> slices_;
};

}  // namespace nybble
