#include "ops/gemm/source.h"

#include "ops/common.h"

namespace nybble {
namespace {

bool is_rotated(const Operand& x) { return x.quantized() != nullptr && x.quantized()->scheme.hadamard; }

GemmOperand operand_of(const Matrix& x) { return {x.rows, x.cols, x}; }

/// Rows of a contiguous tensor that has `rows` of them.
Tensor slice(const Tensor& x, Index rows, Index first, Index count) {
  const Index width = x.count() / rows;
  return {{x.as<std::byte>() + first * width * size_of(x.dtype), x.dtype, {count, width}, x.device}, nullptr};
}

bool can_slice(const QuantizedTensor& q) {
  return is_mergeable(q) && q.layout == Layout::kPlain && q.shape[0] != 0 &&
         (!q.global || q.global->values.count() == 1 || q.global->values.count() == q.shape[0]);
}

}  // namespace

void check_operand(const char* op, const char* name, const Operand& x, const Context& ctx) {
  if (x.quantized() == nullptr) {
    check_values(op, name, x.plain(), ctx);
    return;
  }
  check_device(op, name, x.device(), ctx);
  if (x.quantized()->layout != Layout::kPlain && x.quantized()->layout != gemm_layout(ctx)) {
    throw ValueError(op, ": ", name, " is packed for another kind of device");
  }
}

bool rotations_cancel(const Operand& a, const Operand& w) {
  const auto along_sum = [](const Operand& x) {
    return is_rotated(x) && (x.quantized()->axis == Axis::kColumn) == x.is_transposed();
  };
  return along_sum(a) && along_sum(w);
}

Matrix matrix_at(const TensorView& x, Index index) {
  const int rank = x.shape.rank();
  Matrix matrix{x.as<std::byte>(), x.dtype, rank < 2 ? 1 : x.shape[-2], x.shape[-1]};
  matrix.col_stride = matrix.cols > 1 ? x.strides[-1] : 1;
  matrix.row_stride = matrix.rows > 1 ? x.strides[-2] : matrix.cols;
  for (int i = rank - 3; i >= 0; index /= x.shape[i--]) {
    matrix.data += index % x.shape[i] * x.strides[i] * size_of(x.dtype);
  }
  return matrix;
}

GemmSource::GemmSource(const Context& ctx, const Operand& x, bool keep_rotation)
    : ctx_(ctx), q_(x.quantized()), transposed_(x.is_transposed()) {
  if (q_ == nullptr) {
    plain_ = {transposed_ ? x.plain().transposed() : x.plain(), nullptr};
  } else if (is_rotated(x) && !keep_rotation) {
    decode();
  }
}

void GemmSource::decode() {
  const Tensor values = dequantize(ctx_, *q_);
  plain_ = transposed_ ? Tensor{values.transposed(), values.owner} : values;
  q_ = nullptr;
}

void GemmSource::copy() { plain_ = contiguous_copy(ctx_, plain_); }

GemmOperand GemmSource::part_of(const QuantizedTensor& q, Index part, Index parts) const {
  const Index rows = q.shape.count(1) / parts;
  const Index cols = q.shape[-1];
  return {transposed_ ? cols : rows, transposed_ ? rows : cols, {}, &q, part, parts, transposed_};
}

GemmOperand GemmSource::matrix(Index index) const {
  return q_ == nullptr ? operand_of(matrix_at(plain_, index)) : part_of(*q_, index, q_->shape.count(2));
}

std::optional<GemmOperand> GemmSource::merged() const {
  if (q_ == nullptr) {
    const std::optional<Matrix> rows = merge_rows(plain_);
    return rows ? std::optional(operand_of(*rows)) : std::nullopt;
  }
  const bool is_one = q_->shape.count(2) == 1 || (is_mergeable(*q_) && !transposed_);
  return is_one ? std::optional(part_of(*q_, 0, 1)) : std::nullopt;
}

GemmOperand GemmSource::lines(Index first, Index count) {
  if (q_ != nullptr && (transposed_ || !can_slice(*q_))) {
    decode();
  }
  if (q_ == nullptr) {
    return operand_of(matrix_at(plain_, 0).slice(first, count));
  }
  const Index rows = q_->shape[0];
  QuantizedTensor& q = slices_.emplace_back(*q_);
  q.shape[0] = count;
  q.data = slice(q.data, rows, first, count);
  if (q.scheme.block != Block::tensor()) {
    q.scales = slice(q.scales, rows, first, count);
  }
  if (q.global && q.global->values.count() != 1) {
    q.global->values = slice(q.global->values, rows, first, count);
  }
  return part_of(q, 0, 1);
}

}  // namespace nybble
