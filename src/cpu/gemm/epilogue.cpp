// Turns a tile of sums into results while it is in L1. Edge tiles use masked loads and stores of the same width.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/epilogue.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/families-inl.h"
#include "cpu/simd/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

class Tile {
 public:
  Tile(float* values, Index panel_floats, Region region)
      : values_(values), panel_floats_(panel_floats), region_(region) {}

  /// Calls `body(value, row, col)` for each vector, with its place in the output.
  template <class Body>
  HWY_INLINE void for_each(const Body& body) const {
    const Region region = region_;  // in registers, whatever the body stores to
    float* panel = values_;
    for (Index col = region.col; col < region.col + region.cols; col += kLanes, panel += panel_floats_) {
      for (Index r = 0; r < region.rows; ++r) {
        body(*pointer_cast<F32s>(panel + r * kLanes), region.row + r, col);
      }
    }
  }

  /// Calls `body(value, loaded)` with the same elements of `x`.
  template <class Body>
  HWY_INLINE void combine(const Matrix x, const Body& body) const {
    const Index end = this->end();
    with_element_type(x.dtype, [&]<class T>(T*) HWY_ATTR {
      for_each([&](F32s& value, Index row, Index col) HWY_ATTR {
        const T* first = pointer_cast<const T>(x.data) + row * x.row_stride + col * x.col_stride;
        T gathered[kLanes];
        for (Index i = 0; HWY_UNLIKELY(x.col_stride != 1) && i < std::min(kLanes, end - col); ++i) {
          gathered[i] = first[i * x.col_stride];
        }
        body(value, load_floats(x.col_stride == 1 ? first : gathered, end - col));
      });
    });
  }

  /// Stores `convert(value, row, col)` of each vector.
  template <class Convert>
  HWY_INLINE void store(const Matrix out, const Convert& convert) const {
    const Index end = this->end();
    with_element_type(out.dtype, [&]<class T>(T*) HWY_ATTR {
      for_each([&](F32s& value, Index row, Index col) HWY_ATTR {
        T* first = pointer_cast<T>(out.data) + row * out.row_stride + col * out.col_stride;
        T scattered[kLanes];
        store_floats(convert(value, row, col), out.col_stride == 1 ? first : scattered, end - col);
        for (Index i = 0; HWY_UNLIKELY(out.col_stride != 1) && i < std::min(kLanes, end - col); ++i) {
          first[i * out.col_stride] = scattered[i];
        }
      });
    });
  }

  HWY_NOINLINE void store(const Matrix& out) const {
    store(out, [](F32s value, Index, Index) HWY_ATTR { return value; });
  }

  [[nodiscard]] Index end() const { return region_.col + region_.cols; }
  [[nodiscard]] Index first_row() const { return region_.row; }

 private:
  float* values_;
  Index panel_floats_;
  Region region_;
};

/// The scales of lines, and then the bias.
struct Affine {
  const float* row_factors;
  const float* col_factors;
  const float* bias;

  [[nodiscard]] HWY_INLINE F32s factor(Index row, Index col) const {
    return hn::Mul(hn::Set(kF32, row_factors[row]), hn::LoadU(kF32, col_factors + col));
  }
  HWY_INLINE F32s operator()(F32s sum, Index row, Index col) const {
    return hn::MulAdd(sum, factor(row, col), hn::LoadU(kF32, bias + col));
  }
};

void apply_activation(const Tile& tile, Activation activation) {
  with_activation(activation, [&]<Activation kActivation>() HWY_ATTR {
    tile.for_each([](F32s& z, Index, Index) HWY_ATTR { z = activate<kActivation>(z); });
  });
}

HWY_NOINLINE F32s slope_of(Activation activation, F32s z) {
  F32s slope;
  with_activation(activation, [&]<Activation kActivation>() HWY_ATTR { slope = activation_slope<kActivation>(z); });
  return slope;
}

void raise_amax(const Tile& tile, u32& amax) {
  I32s largest = hn::Set(kI32, static_cast<std::int32_t>(amax));
  tile.for_each([&](F32s y, Index, Index col) HWY_ATTR {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::IfThenElseZero(hn::FirstN(kF32, tile.end() - col), hn::Abs(y))));
  });
  amax = hn::ReduceMax(kI32, largest);
}

void sum_columns(const Tile& tile, float* sums) {
  tile.for_each([&](F32s y, Index row, Index col) HWY_ATTR {
    hn::StoreU(row == tile.first_row() ? y : hn::Add(y, hn::LoadU(kF32, sums + col)), kF32, sums + col);
  });
}

HWY_NOINLINE void finish_fused(const Tile& tile, const Affine affine, const Epilogue& epilogue) {
  if (const float* alphas = epilogue.alphas) {  // apart from the factors, whose product with it could underflow
    tile.for_each([&](F32s& z, Index row, Index col) HWY_ATTR {
      z = hn::MulAdd(hn::Mul(z, affine.factor(row, col)), hn::LoadU(kF32, alphas + col),
                     hn::LoadU(kF32, affine.bias + col));
    });
  } else {
    tile.for_each([&](F32s& z, Index row, Index col) HWY_ATTR { z = affine(z, row, col); });
  }
  if (epilogue.c) {
    const F32s beta = hn::Set(kF32, epilogue.beta);
    tile.combine(*epilogue.c, [&](F32s& z, F32s c) HWY_ATTR { z = hn::MulAdd(beta, c, z); });
  }
  if (epilogue.aux && epilogue.backward) {
    tile.combine(*epilogue.aux, [&](F32s& z, F32s saved) HWY_ATTR { z *= slope_of(epilogue.activation, saved); });
  } else {
    if (epilogue.aux) {
      tile.store(*epilogue.aux);
    }
    apply_activation(tile, epilogue.activation);
  }
  if (epilogue.amax != nullptr) {
    raise_amax(tile, *epilogue.amax);
  }
  if (epilogue.column_sums != nullptr) {
    sum_columns(tile, epilogue.column_sums + tile.first_row() / kTileRows * epilogue.column_sums_stride);
  }
  tile.store(epilogue.out);
}

void finish_tile(float* values, Index panel_floats, Region region, const Epilogue& epilogue) {
  const Tile tile(values, panel_floats, region);
  const Affine affine{epilogue.row_factors, epilogue.col_factors, epilogue.bias};
  if (epilogue.is_plain) {
    Matrix out = epilogue.out;
    out.col_stride = 1;  // as it is, but now the compiler knows
    tile.store(out, affine);
  } else {
    finish_fused(tile, affine, epilogue);
  }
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
