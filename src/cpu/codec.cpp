// Casts without a scale. Encoding calls the scalar definitions, and the compiler vectorises them.
#include <atomic>

#include "core/backend.h"
#include "cpu/pieces.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/codec.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/decode-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

template <class Cast>
HWY_INLINE void cast_rows(const float* values, Index width, Region region, u8* out, Index out_stride, Cast cast) {
  for (Index row = 0; row < region.rows; ++row) {
    const float* HWY_RESTRICT from = values + row * width;
    u8* HWY_RESTRICT to = out + (region.row + row) * out_stride + region.col;
    for (Index col = 0; col < region.cols; ++col) {
      to[col] = static_cast<u8>(cast(from[col]));
    }
  }
}

/// Returns whether every value had a code.
bool encode_piece(const Matrix& x, Region region, Format format, EncodeOptions options, u8* out) {
  HWY_ALIGN float values[kPieceSize];
  const Index width = round_up(region.cols, kPieceAlignment);
  read_region(x, region, values, width);
  const numerics::FormatSpec f = numerics::spec(format);
  const auto cast_with = [&](auto cast) HWY_ATTR { cast_rows(values, width, region, out, x.cols, cast); };
  if (format == Format::kE8M0) {
    cast_with([=](float v) HWY_ATTR { return numerics::encode_e8m0(v, options.exponent_rounding, options.saturate); });
  } else if (f.has_nan()) {
    cast_with([=](float v) HWY_ATTR { return numerics::encode(f, v, options.saturate); });
  } else if (format == Format::kE4M3B15) {
    cast_with([](float v) HWY_ATTR { return numerics::saturate_e4m3b15(v); });
  } else {
    cast_with([=](float v) HWY_ATTR { return numerics::saturate(f, v); });
  }
  u32 largest = 0;
  for (Index i = 0; !f.has_nan() && i < region.rows * width; ++i) {
    largest = std::max(largest, numerics::magnitude_bits(values[i]));
  }
  return largest < numerics::kInfBits;
}

/// Returns the bitwise or of the codes.
u8 decode_run(const u8* HWY_RESTRICT codes, Index count, Format format, float* HWY_RESTRICT out) {
  u8 seen = 0;
  for (Index i = 0; i < count; ++i) {
    seen |= codes[i];
  }
  if (format == Format::kE8M0) {
    std::transform(codes, codes + count, out, [](u8 code) HWY_ATTR { return numerics::decode_e8m0(code); });
    return seen;
  }
  const float one = 1;
  decode_row<false, false>(VectorDecoder(format), codes, count, &one, kWholeShift, count,
                           [=](Index col, Pair values) NYBBLE_LAMBDA {
                             if (col < count) {
                               store_pair(values, out + col, count - col);
                             }
                           });
  return seen;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

bool encode(const Context& ctx, const TensorView& x, Format format, const EncodeOptions& options,
            const TensorView& out) {
  const Matrix matrix = flattened(matrix_of(x));
  auto* kernel = NYBBLE_KERNEL(encode_piece);
  std::atomic<bool> complete = true;
  for_each_piece(ctx, matrix.rows, matrix.cols, matrix.col_stride == 1 ? 1 : 16, 0.5, [&](Region region) {
    if (!kernel(matrix, region, format, options, out.as<std::uint8_t>())) {
      complete = false;
    }
  });
  return complete;
}

bool decode(const Context& ctx, const TensorView& codes, Format format, const TensorView& out) {
  auto* kernel = NYBBLE_KERNEL(decode_run);
  const Index count = codes.count();
  std::atomic<bool> valid = true;
  parallel_for(threads_for(ctx, static_cast<double>(count)), ceil_div(count, kPieceSize), [&](Index piece, int) {
    const Index first = piece * kPieceSize;
    const int seen =
        kernel(codes.as<std::uint8_t>() + first, std::min(kPieceSize, count - first), format, out.as<float>() + first);
    if (seen >> numerics::spec(format).bits() != 0) {
      valid = false;
    }
  });
  return valid;
}

}  // namespace nybble::cpu
#endif
