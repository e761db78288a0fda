// Brings a region of an operand into L1 as the values that a micro-kernel takes, in the order of its memory.
#if defined(NYBBLE_STAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_STAGE_INL_H
#undef NYBBLE_STAGE_INL_H
#else
#define NYBBLE_STAGE_INL_H
#endif

#include "cpu/gemm/lookup-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// `numerics::leading_part`.
template <bool kTf32>
HWY_INLINE F32s leading_part(F32s rest) {
  const U32s bits = hn::BitCast(kU32, rest);
  const U32s half = kTf32 ? hn::Set(kU32, 0x1000)
                          : hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1)), hn::Set(kU32, 0x7FFF));
  const U32s rounded = hn::And(hn::Add(bits, half), hn::Set(kU32, kTf32 ? ~0x1FFFU : ~0xFFFFU));
  return hn::BitCast(kF32,
                     hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(rest)), hn::Set(kU32, numerics::kNanBits), rounded));
}

/// Calls `body(part, index)` for the first `count` parts of `rest`.
template <class Body>
HWY_INLINE void for_each_part(F32s rest, Precision precision, int count, const Body& body) {
  for (int index = 0; index < count; ++index) {
    const F32s part = numerics::has_tf32_parts(precision) ? leading_part<true>(rest) : leading_part<false>(rest);
    body(part, index);
    rest -= part;
  }
}

template <bool kTf32, class T>
HWY_INLINE void cut_part(const float* x, Index count, int part, T* out, Index width) {
  const auto leading = [](Pair rest) NYBBLE_LAMBDA {
    return Pair{leading_part<kTf32>(rest.low), leading_part<kTf32>(rest.high)};
  };
  for (Index i = 0; i < width; i += kPair) {
    Pair rest = HWY_LIKELY(i + kPair <= count)
                    ? load_pair(x + i)
                    : Pair{load_floats(x + i, count - i), load_floats(x + i + kLanes, count - i - kLanes)};
    for (int earlier = 0; earlier < part; ++earlier) {
      rest = rest - leading(rest);
    }
    store_pair(sizeof(T) == 2 ? rest : leading(rest), out + i);  // which rounds bfloat16 itself
  }
}

template <class T>
void read_part(const Matrix& x, Precision precision, int part, const Region& region, T* out, Index width) {
  HWY_ALIGN float gathered[std::max(2 * kWordsPerPanel, kMaxPackLines)];
  for (Index row = region.row; row < region.row + region.rows; ++row, out += width) {
    const float* values = x.col_stride == 1 ? pointer_cast<const float>(x.at(row, region.col)) : gathered;
    if (x.col_stride != 1) {
      read_region(x, {row, region.col, 1, region.cols}, gathered, width);
    }
    numerics::has_tf32_parts(precision) ? cut_part<true>(values, region.cols, part, out, width)
                                        : cut_part<false>(values, region.cols, part, out, width);
  }
}

/// Whether the memory of `x` holds the very `T`s that the kernel takes.
template <class T>
HWY_INLINE bool is_as_packed(const GemmInput& x) {
  return !x.q && x.precision == Precision::kFloat32 &&
         x.plain.dtype == (sizeof(T) == 4 ? DType::kFloat32 : DType::kBFloat16);
}

/// `region` is in the orientation of the operand's memory. `T` is float, BFloat16, or u8 for bare codes.
template <class T>
void stage(const GemmInput& x, int part, const Region& region, T* out, Index width) {
  if constexpr (sizeof(T) == 1) {
    const QuantizedMatrix& q = *x.q;  // NOLINT(bugprone-unchecked-optional-access)
    const bool is_packed = q.is_packed();
    const auto [rows, cols, row_bytes] = std::array{region.rows, region.cols, q.row_bytes};
    const u8* codes = q.codes_at(region.row, region.col);
    for (Index row = 0; row < rows; ++row, codes += row_bytes) {
      for (Index col = 0; col < width; col += kChunk) {
        const Index left = cols - col;
        hn::Store(is_packed ? load_codes<true>(codes, col, left) : load_codes<false>(codes, col, left), kU8,
                  out + row * width + col);
      }
    }
  } else if (x.q) {
    if constexpr (sizeof(T) == 2) {
      if (look_up_region(*x.q, region, x.in_values, out, width)) {
        return;
      }
    }
    decode_region(*x.q, region, x.in_values, out, width);
  } else if (x.precision != Precision::kFloat32) {
    read_part(x.runs_across_lines() ? x.plain.transposed() : x.plain, x.precision, part, region, out, width);
  } else {
    read_region(x.runs_across_lines() ? x.plain.transposed() : x.plain, region, out, width);
  }
}

template <class T>
void zero_rows(T* staged, Index first, Index last, Index width) {
  if (first < last) {
    std::memset(static_cast<void*>(staged + first * width), 0, (last - first) * width * sizeof(T));
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
