// Turns a tile of sums into results while it is in L1. Edge tiles use masked loads and stores of the same width.
#include "cpu/formula_compiler.h"
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/epilogue.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/families-inl.h"
#include "cpu/simd/activation-inl.h"
#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// One column of vectors of a matrix, from the top of a tile down.
class Column {
 public:
  Column() = default;
  Column(const Matrix& x, Index row, Index col)
      : first_(x.at(row, col)), stride_(x.row_stride * size_of(x.dtype)), col_stride_(x.col_stride), dtype_(x.dtype) {}

  [[nodiscard]] bool exists() const { return first_ != nullptr; }

  /// With `kWhole`, its vectors are whole and contiguous.
  template <bool kWhole>
  [[nodiscard]] HWY_INLINE F32s load(Index row, Index count) const {
    if (!kWhole) {
      return load_any(first_ + row * stride_, col_stride_, dtype_, count);
    }
    F32s values;
    with_element_type(dtype_, [&]<class T>(T*) NYBBLE_LAMBDA { values = load_floats(at<T>(row)); });
    return values;
  }

  template <bool kWhole>
  HWY_INLINE void store(F32s values, Index row, Index count) const {
    if (!kWhole) {
      store_any(values, first_ + row * stride_, col_stride_, dtype_, count);
      return;
    }
    with_element_type(dtype_, [&]<class T>(T*) NYBBLE_LAMBDA { store_rounded(values, at<T>(row), kLanes); });
  }

  template <class T>
  static HWY_INLINE void store_rounded(F32s values, T* out, Index count) {
#if HWY_TARGET == HWY_AVX3_ZEN4
    constexpr int kSubnormal = 0x20;  // which the instruction would flush
    if (hwy::IsSame<T, BFloat16>() && HWY_LIKELY(_mm512_fpclass_ps_mask(values.raw, kSubnormal) == 0)) {
      store_up_to(hn::BitCast(kHalfU16, hn::DemoteTo(hn::Rebind<BFloat16, decltype(kF32)>(), values)), kHalfU16,
                  pointer_cast<u16>(out), count);
      return;
    }
#endif
    store_floats(values, out, count);
  }

  template <class T>
  [[nodiscard]] HWY_INLINE T* at(Index row) const {
    return pointer_cast<T>(first_ + row * stride_);
  }

 private:
  static HWY_NOINLINE F32s load_any(const std::byte* first, Index stride, DType dtype, Index count) {
    F32s values;
    with_element_type(dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
      T gathered[kLanes];
      for (Index i = 0; stride != 1 && i < count; ++i) {
        gathered[i] = pointer_cast<const T>(first)[i * stride];
      }
      values = load_floats(stride == 1 ? pointer_cast<const T>(first) : gathered, count);
    });
    return values;
  }

  static HWY_NOINLINE void store_any(F32s values, std::byte* first, Index stride, DType dtype, Index count) {
    with_element_type(dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
      T scattered[kLanes];
      store_rounded(values, stride == 1 ? pointer_cast<T>(first) : scattered, count);
      for (Index i = 0; stride != 1 && i < count; ++i) {
        pointer_cast<T>(first)[i * stride] = scattered[i];
      }
    });
  }

  std::byte* first_ = nullptr;
  Index stride_ = 0;
  Index col_stride_ = 0;
  DType dtype_ = DType::kFloat32;
};

/// One vector's columns of a tile.
struct Piece {
  const float* sums;
  Index row;
  Index rows;
  Index col;
  Index count;
};

template <class T>
HWY_INLINE void finish_plain(Piece piece, const Epilogue& epilogue) {
  const Column out(epilogue.out, piece.row, piece.col);
  const float* row_factors = epilogue.row_factors + piece.row;
  const F32s col_factors = hn::LoadU(kF32, epilogue.col_factors + piece.col);
  const F32s bias = hn::LoadU(kF32, epilogue.bias + piece.col);
  const auto finish = [&](Index r, Index count) NYBBLE_LAMBDA {
    const F32s factor = hn::Mul(hn::Set(kF32, row_factors[r]), col_factors);
    Column::store_rounded(hn::MulAdd(hn::Load(kF32, piece.sums + r * kLanes), factor, bias), out.at<T>(r), count);
  };
  if (piece.rows == kTileRows && piece.count == kLanes) {
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) {
      finish(r, kLanes);
    }
    return;
  }
  for (Index r = 0; r < piece.rows; ++r) {
    finish(r, piece.count);
  }
}

/// Fills a vector of `z` for each row and, in the backward pass, one of `saved`.
template <bool kWhole>
HWY_INLINE void scale_piece(Piece piece, const Epilogue& epilogue, F32s* HWY_RESTRICT z, F32s* HWY_RESTRICT saved) {
  const auto [sums, row, rows, col, count] = piece;
  const float* row_factors = epilogue.row_factors + row;
  const F32s col_factors = hn::LoadU(kF32, epilogue.col_factors + col);
  const F32s bias = hn::LoadU(kF32, epilogue.bias + col);
  const float* alphas = epilogue.alphas;
  for (Index r = 0; r < rows; ++r) {
    const F32s factor = hn::Mul(hn::Set(kF32, row_factors[r]), col_factors);
    const F32s sum = hn::Load(kF32, sums + r * kLanes);
    // Alpha stays apart from the factor, as their product could underflow.
    z[r] = alphas == nullptr ? hn::MulAdd(sum, factor, bias)
                             : hn::MulAdd(sum * factor, hn::LoadU(kF32, alphas + col), bias);
  }
  if (epilogue.c) {
    const Column c(*epilogue.c, row, col);
    const F32s beta = hn::Set(kF32, epilogue.beta);
    for (Index r = 0; r < rows; ++r) {
      z[r] = hn::MulAdd(beta, c.load<kWhole>(r, count), z[r]);
    }
  }
  if (epilogue.aux) {
    const Column aux(*epilogue.aux, row, col);
    const bool backward = epilogue.backward;
    for (Index r = 0; r < rows; ++r) {
      backward ? void(saved[r] = aux.load<kWhole>(r, count)) : aux.store<kWhole>(z[r], r, count);
    }
  }
}

/// In a loop of nothing else, so that many of an activation's long chains overlap. Returns `z` or `y`.
HWY_NOINLINE const F32s* activate_all(const Epilogue& epilogue, F32s* z, F32s* saved, F32s* y, Index count) {
  if (epilogue.formula != nullptr) {
    const Index size = round_up(count * kLanes, kFormulaChunk);
    std::fill(z + count, z + size / kLanes, hn::Zero(kF32));
    std::fill(saved + count, saved + size / kLanes, hn::Zero(kF32));
    const FormulaOperand operands[] = {{pointer_cast<char>(saved)}, {pointer_cast<char>(z)}, {pointer_cast<char>(y)}};
    FormulaLoop* loop = float32_loop_of(*epilogue.formula);
    loop(operands + (epilogue.backward ? 0 : 1), 1, size);
    return y;
  }
  const bool backward = epilogue.backward;
  with_activation(epilogue.activation, [&]<Activation kActivation>() HWY_ATTR {
    for (Index i = 0; backward && i < count; ++i) {
      z[i] *= activation_slope<kActivation>(saved[i]);
    }
    for (Index i = 0; !backward && i < count; ++i) {
      z[i] = activate<kActivation>(z[i]);
    }
  });
  return z;
}

template <bool kWhole>
HWY_INLINE void store_piece(Piece piece, const Epilogue& epilogue, const F32s* HWY_RESTRICT y) {
  const auto [sums, row, rows, col, count] = piece;
  const Column out(epilogue.out, row, col);
  for (Index r = 0; r < rows; ++r) {
    out.store<kWhole>(y[r], r, count);
  }
  if (epilogue.amax != nullptr) {
    I32s largest = hn::Zero(kI32);
    for (Index r = 0; r < rows; ++r) {
      largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(y[r])));
    }
    const auto amax = static_cast<u32>(hn::ReduceMax(kI32, hn::IfThenElseZero(hn::FirstN(kI32, count), largest)));
    *epilogue.amax = std::max(*epilogue.amax, amax);
  }
  if (epilogue.column_sums != nullptr) {
    F32s total = hn::Zero(kF32);
    for (Index r = 0; r < rows; ++r) {
      total += y[r];
    }
    hn::StoreU(total, kF32, epilogue.column_sums + row / kTileRows * epilogue.column_sums_stride + col);
  }
}

/// Calls `body(piece, index)`.
template <class Body>
HWY_INLINE void for_each_piece(const float* sums, Index panel_floats, const Region& region, const Body& body) {
  for (Index i = 0, col = 0; col < region.cols; ++i, col += kLanes) {
    body(Piece{sums + i * panel_floats, region.row, region.rows, region.col + col, std::min(kLanes, region.cols - col)},
         i);
  }
}

/// For up to a register tile's columns.
HWY_NOINLINE void finish_fused(const float* sums, Index panel_floats, const Region& region, const Epilogue& epilogue) {
  constexpr Index kVectors = round_up(kTilePanels * kTileRows * kLanes, kFormulaChunk) / kLanes;
  F32s z[kVectors];
  F32s saved[kVectors];
  F32s of_formula[kVectors];
  const auto is_dense = [](const std::optional<Matrix>& x) { return !x || x->col_stride == 1; };
  const bool dense = epilogue.out.col_stride == 1 && is_dense(epilogue.c) && is_dense(epilogue.aux);
  for_each_piece(sums, panel_floats, region, [&](Piece piece, Index i) NYBBLE_LAMBDA {
    dense&& piece.count == kLanes ? scale_piece<true>(piece, epilogue, z + i * piece.rows, saved + i * piece.rows)
                                  : scale_piece<false>(piece, epilogue, z + i * piece.rows, saved + i * piece.rows);
  });
  const F32s* y = activate_all(epilogue, z, saved, of_formula, ceil_div(region.cols, kLanes) * region.rows);
  for_each_piece(sums, panel_floats, region, [&](Piece piece, Index i) NYBBLE_LAMBDA {
    dense&& piece.count == kLanes ? store_piece<true>(piece, epilogue, y + i * piece.rows)
                                  : store_piece<false>(piece, epilogue, y + i * piece.rows);
  });
}

void finish_tile(float* sums, Index panel_floats, const Region& region, const Epilogue& epilogue) {
  if (epilogue.is_plain) {
    with_element_type(epilogue.out.dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
      for_each_piece(sums, panel_floats, region,
                     [&](Piece piece, Index) NYBBLE_LAMBDA { finish_plain<T>(piece, epilogue); });
    });
    return;
  }
  constexpr Index kCols = kTilePanels * kLanes;
  for (Index col = 0; col < region.cols; col += kCols) {
    finish_fused(sums + col / kLanes * panel_floats, panel_floats,
                 {region.row, region.col + col, region.rows, std::min(kCols, region.cols - col)}, epilogue);
  }
}

void finish_squares(float* sums, Side staged, const Region& region, const Epilogue& epilogue) {
  for (Index row = 0; row < region.rows; row += kTileRows) {
    if (staged == Side::kW && row % kLanes == 0) {
      transpose_square(pointer_cast<U32s>(sums + row * kLanes));
    }
    finish_tile(sums + row * kLanes, kLanes * kLanes,
                {region.row + row, region.col, std::min(kTileRows, region.rows - row), region.cols}, epilogue);
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

FinishTile* finish_tile_kernel() { return NYBBLE_KERNEL(finish_tile); }
FinishSquares* finish_squares_kernel() { return NYBBLE_KERNEL(finish_squares); }

}  // namespace nybble::cpu
#endif
