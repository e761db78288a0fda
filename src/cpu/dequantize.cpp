// Codes and scales back to values.
#include "core/backend.h"
#include "cpu/pieces.h"
#include "cpu/targets.h"
#include "nybble/numerics/hadamard.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dequantize.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

void undo_hadamard(float* values, Index width, Index rows, Axis axis) {
  constexpr Index kRun = numerics::kHadamardRun;
  if (axis == Axis::kRow) {
    for (Index start = 0; start < rows * width; start += kRun) {
      numerics::inverse_hadamard(values + start);
    }
    return;
  }
  for (float* band = values; band < values + rows * width; band += kRun * width) {
    NYBBLE_INDEPENDENT_ITERATIONS
    for (Index col = 0; col < width; ++col) {
      float run[kRun];
#pragma GCC unroll 16
      for (Index i = 0; i < kRun; ++i) {
        run[i] = band[i * width + col];
      }
      numerics::inverse_hadamard(run);
#pragma GCC unroll 16
      for (Index i = 0; i < kRun; ++i) {
        band[i * width + col] = run[i];
      }
    }
  }
}

void dequantize_piece(const QuantizedMatrix& q, Region region, const Matrix& out) {
  HWY_ALIGN float values[kPieceSize];
  const Index width = round_up(region.cols, kPieceAlignment);
  decode_region(q, region, Scaling::kAll, values, width);
  if (q.scheme.hadamard) {
    undo_hadamard(values, width, region.rows, q.axis);
  }
  for (Index row = 0; row < std::min(region.rows, out.rows - region.row); ++row) {
    write_row(values + row * width, std::min(region.cols, out.cols - region.col), out.dtype,
              out.at(region.row + row, region.col));
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void dequantize(const Context& ctx, const QuantizedTensor& q, const TensorView& out) {
  auto* kernel = NYBBLE_KERNEL(dequantize_piece);
  const Matrix whole = matrix_of(out);
  const Index parts = part_count(q);
  for (Index part = 0; part < parts; ++part) {
    const QuantizedMatrix matrix = matrix_of(q, part, parts);
    const Matrix to = whole.slice(part * (whole.rows / parts), whole.rows / parts);
    for_each_piece(ctx, matrix.rows, matrix.cols, 0.4, [&](Region region) { kernel(matrix, region, to); });
  }
}

void global_multiplier(const Context& /*ctx*/, const GlobalScale& global, float range, const TensorView& out) {
  const DefaultFloatMode mode;
  std::transform(global.values.as<float>(), global.values.as<float>() + out.count(), out.as<float>(),
                 [&](float value) { return numerics::apply_global(1, value, global.form, range); });
}

}  // namespace nybble::cpu
#endif
