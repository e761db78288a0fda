// Codes and scales back to values.
#include "core/backend.h"
#include "cpu/pieces.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dequantize.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/butterflies-inl.h"
#include "cpu/simd/decode-inl.h"
#include "cpu/simd/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

void undo_hadamard(float* values, Index width, Index rows, Axis axis) {
  if (axis == Axis::kRow) {
    const Runs signs = Runs::weights<4>();
    for (float* at = values; at < values + rows * width; at += Runs::kLength) {
      Runs runs = Runs::load(at);
      for (int v = 0; v < kRunVectors; ++v) {
        runs.even[v] *= hn::Set(kF32, 0.25F);
        runs.odd[v] *= hn::Set(kF32, 0.25F);
      }
      runs.mix();
      runs.multiply(signs);
      for (int v = 0; v < kRunVectors; ++v) {
        hn::StoreInterleaved2(runs.even[v], runs.odd[v], kF32, at + v * kPair);
      }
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

/// Rounds values, subnormals too, and writes those that lie within a row.
template <class T>
struct RowWriter {
  T* out;
  Index cols;
  bool streaming;

  HWY_INLINE void operator()(Index col, Pair values) const {
    if constexpr (hwy::IsSame<T, float>()) {
      write(values.low, kF32, out + col, cols - col);
      write(values.high, kF32, out + col + kLanes, cols - col - kLanes);
    } else if constexpr (hwy::IsSame<T, BFloat16>()) {
      write(round_to_bfloat16(values), kU16, pointer_cast<u16>(out) + col, cols - col);
    } else {
      const auto bits = [](F32s v) NYBBLE_LAMBDA { return hn::BitCast(kHalfU16, narrow<Float16>(v)); };
      write(hn::Combine(kU16, bits(values.high), bits(values.low)), kU16, pointer_cast<u16>(out) + col, cols - col);
    }
  }

  template <class Tag>
  HWY_INLINE void write(hn::Vec<Tag> v, Tag tag, hn::TFromD<Tag>* to, Index count) const {
    if (HWY_LIKELY(count >= static_cast<Index>(hn::MaxLanes(tag)))) {
      store_bytes(hn::BitCast(kU8, v), to, streaming);
    } else if (count > 0) {
      hn::StoreN(v, tag, to, count);
    }
  }
};

void dequantize_piece(const QuantizedMatrix& q, Region region, const Matrix& out, bool streaming) {
  const Index width = round_up(region.cols, kChunk);
  const Index cols = std::min(region.cols, out.cols - region.col);
  const auto writer_of = [&]<class T>(T*, Index row) NYBBLE_LAMBDA {
    return RowWriter<T>{pointer_cast<T>(out.at(region.row + row, region.col)), cols, streaming};
  };
  if (!q.scheme.hadamard && out.dtype == DType::kFloat32) {
    decode_pairs(q, region, Scaling::kAll, width,
                 [&](Index row) NYBBLE_LAMBDA { return writer_of(static_cast<float*>(nullptr), row); });
    return;
  }
  HWY_ALIGN float values[kPieceSize];
  decode_region(q, region, Scaling::kAll, values, width);
  if (q.scheme.hadamard) {
    undo_hadamard(values, width, region.rows, q.axis);
  }
  with_element_type(out.dtype, [&](auto* type) NYBBLE_LAMBDA {
    for (Index row = 0; row < std::min(region.rows, out.rows - region.row); ++row) {
      const auto write = writer_of(type, row);
      for (Index col = 0; col < cols; col += kPair) {
        write(col, load_pair(values + row * width + col));
      }
    }
  });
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
  const Index least_rows = q.axis == Axis::kColumn ? numerics::kHadamardRun : 1;  // which also share their scales
  const bool streaming = streams_by_rows(whole) && std::bit_cast<std::uintptr_t>(whole.data) % kCacheLine == 0;
  for (Index part = 0; part < parts; ++part) {
    const QuantizedMatrix matrix = matrix_of(q, part, parts);
    const Matrix to = whole.slice(part * (whole.rows / parts), whole.rows / parts);
    for_each_piece(ctx, matrix.rows, matrix.cols, least_rows, 0.3,
                   [&](Region region) { kernel(matrix, region, to, streaming); });
  }
}

void global_multiplier(const Context& /*ctx*/, const GlobalScale& global, float range, const TensorView& out) {
  const DefaultFloatMode mode;
  std::transform(global.values.as<float>(), global.values.as<float>() + out.count(), out.as<float>(),
                 [&](float value) { return numerics::apply_global(1, value, global.form, range); });
}

}  // namespace nybble::cpu
#endif
