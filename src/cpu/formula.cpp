// A user's formula as a producer of tiles. Its loop takes contiguous float32 and bfloat16 where they lie, and anything
// else goes through a small float32 buffer.
#include "cpu/formula_compiler.h"
#include "cpu/quantize/producer.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formula.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/decode-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

void widen_plain(const Matrix& x, Region region, float* out, Index width) { read_region(x, region, out, width); }

void widen_codes(const QuantizedMatrix& q, Region region, float* out, Index width) {
  decode_region(q, region, Scaling::kAll, out, width);
}

void narrow_rows(const float* values, Index width, Region region, const Matrix& out) {
  for (Index row = 0; row < region.rows; ++row) {
    write_row(values + row * width, region.cols, out.dtype, out.at(region.row + row, region.col));
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {
namespace {

constexpr int kMaxOperands = formula::kMaxInputs + 2;
constexpr int kCheapCost = 16;  // up to which computing again beats storing and loading
constexpr Index kBufferSize = 2048;
constexpr Index kTransposedRows = 16;  // that are read together from a column-major input

/// Nothing if it needs a buffer.
std::optional<Access> access_in_place(DType dtype, Index col_stride) {
  if (dtype == DType::kFloat16 || (col_stride != 0 && col_stride != 1)) {
    return std::nullopt;
  }
  if (col_stride == 0) {
    return dtype == DType::kFloat32 ? Access::kSharedFloat32 : Access::kSharedBFloat16;
  }
  return dtype == DType::kFloat32 ? Access::kFloat32 : Access::kBFloat16;
}

std::optional<Access> access_in_place(const Operand& x) {
  return x.quantized() != nullptr ? std::nullopt : access_in_place(x.plain().dtype, x.plain().strides[-1]);
}

bool is_column_major(const Operand& x) {
  return x.quantized() == nullptr && x.plain().strides[-2] == 1 && std::abs(x.plain().strides[-1]) > 1;
}

/// `x` from row `row` on, as far as its rows are evenly spaced.
Matrix rows_from(const TensorView& x, Index row) {
  Index offset = 0;
  for (int d = x.shape.rank() - 2; d > 0; --d) {
    offset += row % x.shape[d] * x.strides[d];
    row /= x.shape[d];
  }
  offset += row * x.strides[0];
  return {x.as<std::byte>() + offset * size_of(x.dtype), x.dtype, 0, 0, x.strides[-2], x.strides[-1]};
}

FormulaOperand operand_at(const Matrix& x, Index row, Index col) {
  return {reinterpret_cast<char*>(x.at(row, col)), x.row_stride * size_of(x.dtype)};
}

class FormulaProducer final : public Producer {
 public:
  FormulaProducer(const Formula& formula, const Shape& shape, std::span<const Operand> inputs, DType out_dtype)
      : Producer({.cycles_per_element = 0.1 + 0.03 * formula.cost,
                  .least_rows = std::ranges::any_of(inputs, is_column_major) ? kTransposedRows : 1,
                  .twin_halves = formula.results == 2,
                  .cheap = formula.cost <= kCheapCost}),
        inputs_(inputs),
        count_(formula.inputs + formula.results),
        even_rows_(shape[-2]) {
    std::array<Access, kMaxOperands> accesses{};
    for (int i = 0; i < count_; ++i) {
      const std::optional<Access> access =
          i < formula.inputs ? access_in_place(inputs[i]) : access_in_place(out_dtype, 1);
      accesses[i] = access.value_or(Access::kFloat32);
      is_buffered_[i] = !access;
      if (i < formula.inputs && inputs[i].quantized() != nullptr) {
        codes_.push_back(matrix_of(*inputs[i].quantized()));
      }
    }
    loop_ = loop_of(formula, std::span(accesses).first(count_));
  }

  void fill(Region region, const Tiles& out, Region /*next*/) const override {
    Index width = region.cols;
    Index height = region.rows;
    if (std::ranges::count(is_buffered_, true) != 0) {
      width = std::min(round_up(region.cols, kTileAlignment), kBufferSize / std::max<Index>(traits().least_rows, 2));
      height = kBufferSize / width;
    }
    for (Index row = 0, rows = 0; row < region.rows; row += rows) {
      rows = std::min({height, region.rows - row, even_rows_ - (region.row + row) % even_rows_});
      for (Index col = 0; col < region.cols; col += width) {
        fill_piece({row, col, rows, std::min(width, region.cols - col)}, width, region, out);
      }
    }
  }

 private:
  /// `piece` counts from the corner of `tile`. A buffer's rows are `width` apart.
  void fill_piece(Region piece, Index width, Region tile, const Tiles& out) const {
    alignas(64) float buffers[kMaxOperands][kBufferSize];
    FormulaOperand operands[kMaxOperands];
    const Region source{tile.row + piece.row, tile.col + piece.col, piece.rows, piece.cols};
    const int inputs = static_cast<int>(inputs_.size());
    auto codes = codes_.begin();
    for (int i = 0; i < count_; ++i) {
      operands[i] = {reinterpret_cast<char*>(buffers[i]), width * Index{sizeof(float)}};
      if (i >= inputs) {
        operands[i] =
            is_buffered_[i] ? operands[i] : operand_at(i == inputs ? out.left : out.right, piece.row, piece.col);
      } else if (inputs_[i].quantized() != nullptr) {
        NYBBLE_KERNEL(widen_codes)(*codes++, source, buffers[i], width);
      } else if (const Matrix x = rows_from(inputs_[i].plain(), source.row); is_buffered_[i]) {
        NYBBLE_KERNEL(widen_plain)(x, {0, source.col, source.rows, source.cols}, buffers[i], width);
      } else {
        operands[i] = operand_at(x, 0, source.col);
      }
    }
    loop_(operands, piece.rows, piece.cols);
    for (int i = inputs; i < count_ && is_buffered_[i]; ++i) {
      NYBBLE_KERNEL(narrow_rows)(buffers[i], width, piece, i == inputs ? out.left : out.right);
    }
  }

  std::span<const Operand> inputs_;
  std::vector<QuantizedMatrix> codes_;
  int count_;
  Index even_rows_;  // each run of this many rows is a matrix in every input
  std::array<bool, kMaxOperands> is_buffered_{};
  FormulaLoop* loop_;
};

}  // namespace

void apply_formula(const Context& ctx, const Formula& formula, const Shape& shape, std::span<const Operand> inputs,
                   const Destination& destination) {
  produce(ctx, FormulaProducer(formula, shape, inputs, destination.dtype), destination);
}

}  // namespace nybble::cpu
#endif
