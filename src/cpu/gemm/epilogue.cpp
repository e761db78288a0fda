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
  for (Index r = 0; r < piece.rows; ++r) {
    const F32s factor = hn::Mul(hn::Set(kF32, row_factors[r]), col_factors);
    Column::store_rounded(hn::MulAdd(hn::Load(kF32, piece.sums + r * kLanes), factor, bias), out.at<T>(r), piece.count);
  }
}

/// All but the activation, with a branch for each option, since the vector units are what is scarce. For each row,
/// `activate_rows` reads `scaled(r)`, which is `z`, and in the backward pass `saved(r)`, and calls `store(y, r)`.
template <bool kBackward, bool kWhole, class ActivateRows>
HWY_INLINE void finish_around(const Piece& piece, const Epilogue& epilogue, const ActivateRows& activate_rows) {
  const float* sums = piece.sums;
  const Index col = piece.col;
  const Index count = piece.count;
  const Column out(epilogue.out, piece.row, col);
  const Column c = epilogue.c ? Column(*epilogue.c, piece.row, col) : Column();
  const Column aux = epilogue.aux ? Column(*epilogue.aux, piece.row, col) : Column();
  const float* row_factors = epilogue.row_factors + piece.row;
  const F32s col_factors = hn::LoadU(kF32, epilogue.col_factors + col);
  const F32s bias = hn::LoadU(kF32, epilogue.bias + col);
  const float* alphas = epilogue.alphas;
  const bool reduces = epilogue.amax != nullptr || epilogue.column_sums != nullptr;
  I32s largest = hn::Zero(kI32);
  F32s total = hn::Zero(kF32);
  const auto scaled = [&](Index r) NYBBLE_LAMBDA {
    const F32s factor = hn::Mul(hn::Set(kF32, row_factors[r]), col_factors);
    F32s z = hn::Load(kF32, sums + r * kLanes);
    // Alpha stays apart from the factor, as their product could underflow.
    z = alphas == nullptr ? hn::MulAdd(z, factor, bias) : hn::MulAdd(z * factor, hn::LoadU(kF32, alphas + col), bias);
    if (c.exists()) {
      z = hn::MulAdd(hn::Set(kF32, epilogue.beta), c.load<kWhole>(r, count), z);
    }
    if (!kBackward && aux.exists()) {
      aux.store<kWhole>(z, r, count);
    }
    return z;
  };
  const auto saved = [&](Index r) NYBBLE_LAMBDA { return aux.load<kWhole>(r, count); };
  const auto store = [&](F32s y, Index r) NYBBLE_LAMBDA {
    if (reduces) {
      largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(y)));
      total += y;
    }
    out.store<kWhole>(y, r, count);
  };
  activate_rows(scaled, saved, store);
  if (epilogue.amax != nullptr) {
    const auto amax = static_cast<u32>(hn::ReduceMax(kI32, hn::IfThenElseZero(hn::FirstN(kI32, count), largest)));
    *epilogue.amax = std::max(*epilogue.amax, amax);
  }
  if (epilogue.column_sums != nullptr) {
    hn::StoreU(total, kF32, epilogue.column_sums + piece.row / kTileRows * epilogue.column_sums_stride + col);
  }
}

template <Activation kActivation, bool kBackward, bool kWhole>
HWY_NOINLINE void finish_fused(const Piece& piece, const Epilogue& epilogue) {
  finish_around<kBackward, kWhole>(piece, epilogue, [&](auto& scaled, auto& saved, auto& store) NYBBLE_LAMBDA {
    for (Index r = 0, rows = piece.rows; r < rows; ++r) {
      const F32s z = scaled(r);
      store(kBackward ? z * activation_slope<kActivation>(saved(r)) : activate<kActivation>(z), r);
    }
  });
}

/// A user's formula takes all rows of the piece as one.
template <bool kBackward, bool kWhole>
HWY_NOINLINE void finish_with_formula(const Piece& piece, const Epilogue& epilogue) {
  finish_around<kBackward, kWhole>(piece, epilogue, [&](auto& scaled, auto& saved, auto& store) NYBBLE_LAMBDA {
    constexpr Index kSize = round_up(kTileRows * kLanes, kFormulaChunk);
    HWY_ALIGN float aux[kSize];
    HWY_ALIGN float z[kSize];
    HWY_ALIGN float y[kSize];
    const Index size = round_up(piece.rows * kLanes, kFormulaChunk);
    for (Index r = 0; r < size / kLanes; ++r) {
      hn::Store(r < piece.rows ? scaled(r) : hn::Zero(kF32), kF32, z + r * kLanes);
      if (kBackward) {
        hn::Store(r < piece.rows ? saved(r) : hn::Zero(kF32), kF32, aux + r * kLanes);
      }
    }
    const FormulaOperand operands[] = {{pointer_cast<char>(aux)}, {pointer_cast<char>(z)}, {pointer_cast<char>(y)}};
    float32_loop_of (*epilogue.formula)(operands + (kBackward ? 0 : 1), 1, size);
    for (Index r = 0; r < piece.rows; ++r) {
      store(hn::Load(kF32, y + r * kLanes), r);
    }
  });
}

using FinishPiece = void(const Piece& piece, const Epilogue& epilogue);

template <bool kWhole>
FinishPiece* fused_kernel(const Epilogue& epilogue) {
  if (epilogue.formula != nullptr) {
    return epilogue.backward ? &finish_with_formula<true, kWhole> : &finish_with_formula<false, kWhole>;
  }
  return with_activation(epilogue.activation, [&]<Activation kActivation>() HWY_ATTR {
    return epilogue.backward ? &finish_fused<kActivation, true, kWhole> : &finish_fused<kActivation, false, kWhole>;
  });
}

void finish_tile(float* sums, Index panel_floats, Region region, const Epilogue& epilogue) {
  const auto for_each_piece = [&](const auto& finish) NYBBLE_LAMBDA {
    for (Index col = 0; col < region.cols; col += kLanes, sums += panel_floats) {
      finish(Piece{sums, region.row, region.rows, region.col + col, std::min(kLanes, region.cols - col)});
    }
  };
  if (epilogue.is_plain) {
    with_element_type(epilogue.out.dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
      for_each_piece([&](const Piece& piece) NYBBLE_LAMBDA { finish_plain<T>(piece, epilogue); });
    });
    return;
  }
  const auto is_dense = [](const std::optional<Matrix>& x) { return !x || x->col_stride == 1; };
  FinishPiece* finish_whole = epilogue.out.col_stride == 1 && is_dense(epilogue.c) && is_dense(epilogue.aux)
                                  ? fused_kernel<true>(epilogue)
                                  : fused_kernel<false>(epilogue);
  for_each_piece([&](const Piece& piece) NYBBLE_LAMBDA {
    (piece.count == kLanes ? finish_whole : fused_kernel<false>(epilogue))(piece, epilogue);
  });
}

void finish_squares(float* sums, Side staged, Region region, const Epilogue& epilogue) {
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
