// Copies a region of a plain matrix, of any type and strides, into a small row-major buffer.
#if defined(NYBBLE_READ_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_READ_INL_H
#undef NYBBLE_READ_INL_H
#else
#define NYBBLE_READ_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

template <class In, class Out>
HWY_INLINE void read_run(const In* HWY_RESTRICT x, Index count, Out* HWY_RESTRICT out, Index width) {
  if constexpr (hwy::IsSame<In, Out>()) {
    const hn::ScalableTag<hwy::MakeUnsigned<In>> tag;
    constexpr Index kStep = HWY_MAX_BYTES / sizeof(In);
    const auto* from = pointer_cast<const hwy::MakeUnsigned<In>>(x);
    auto* to = pointer_cast<hwy::MakeUnsigned<In>>(out);
    Index i = 0;
    for (; i + kStep <= count; i += kStep) {
      hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
    }
    for (; i < width; i += kStep) {
      hn::StoreU(hn::LoadN(tag, from + i, std::max<Index>(count - i, 0)), tag, to + i);
    }
  } else {
    for (Index i = 0; i < width; i += kLanes) {
      store_floats(load_floats(x + i, count - i), out + i, kLanes);
    }
  }
}

/// A stride of 2, as of interleaved gates, is read in vectors.
template <class In, class Out>
void read_strided_run(const In* x, Index stride, Index count, Out* out, Index width) {
  constexpr Index kPiece = 256;
  constexpr Index kStep = HWY_MAX_BYTES / sizeof(In);
  using Bits = hwy::MakeUnsigned<In>;
  const hn::ScalableTag<Bits> tag;
  Bits gathered[kPiece];
  for (Index start = 0; start < width; start += kPiece) {
    const Index present = std::min(count - start, kPiece);
    const In* first = x + start * stride;
    Index i = 0;
    for (; stride == 2 && i + kStep <= std::min(present, count - start - 1);
         i += kStep) {  // the last element's neighbour may not exist
      const auto* pairs = pointer_cast<const Bits>(first + 2 * i);
      hn::StoreU(hn::ConcatEven(tag, hn::LoadU(tag, pairs + kStep), hn::LoadU(tag, pairs)), tag, gathered + i);
    }
#pragma GCC unroll 8
    for (; i < present; ++i) {
      gathered[i] = pointer_cast<const Bits>(first)[i * stride];
    }
    read_run(pointer_cast<const In>(gathered), present, out + start, std::min(width - start, kPiece));
  }
}

template <class In, class Out>
void read_transposed(const In* x, Index col_stride, Index rows, Index cols, Out* out, Index width) {
  for (Index col = 0; col < width; col += kLanes) {
    for (Index row = 0; row < rows; row += kLanes) {
      U32s square[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        square[i] = hn::BitCast(kU32, load_floats(x + (col + i) * col_stride + row, col + i < cols ? rows - row : 0));
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        if (row + i < rows) {
          store_floats(hn::BitCast(kF32, square[i]), out + (row + i) * width + col, kLanes);
        }
      }
    }
  }
}

/// Fills `region.rows` rows of `width` elements, a multiple of `kChunk`, and pads each with zeros. `Out` is float,
/// or BFloat16 if `x` is.
template <class Out>
void read_region(const Matrix& x, Region region, Out* out, Index width) {
  const auto read = [&]<class In>(In*) HWY_ATTR {
    const In* first = pointer_cast<const In>(x.at(region.row, region.col));
    if (x.col_stride != 1 && x.row_stride == 1) {
      read_transposed(first, x.col_stride, region.rows, region.cols, out, width);
      return;
    }
    for (Index row = 0; row < region.rows; ++row) {
      if (x.col_stride == 1) {
        read_run(first + row * x.row_stride, region.cols, out + row * width, width);
      } else {
        read_strided_run(first + row * x.row_stride, x.col_stride, region.cols, out + row * width, width);
      }
    }
  };
  if constexpr (hwy::IsSame<Out, float>()) {
    with_element_type(x.dtype, read);
  } else {
    read(out);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
