// Changes the scales that the rule gave a tile, before any code is made: searches for better ones, or rounds them.
#if defined(NYBBLE_FIT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_FIT_INL_H
#undef NYBBLE_FIT_INL_H
#else
#define NYBBLE_FIT_INL_H
#endif

#include "cpu/quantize/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// What to add to a scale's code. The rule's own comes first, and so wins a tie.
inline std::span<const int> search_offsets(const Scheme& scheme) {
  // From a block's amax clipped by a fifth, to its amax near 3.5 of E2M1's 6. A wider range gains under 0.2%.
  static constexpr int kE4M3[] = {0, -1, 1, -2, 2, 3, 4, 5, 6};
  static constexpr int kE8M0[] = {0, -1, 1};
  if (scheme.scale_format != Format::kE8M0) {
    return kE4M3;
  }
  return std::span(kE8M0).first(scheme.rule == ScaleRule::kUp ? 2 : 3);
}

/// Searches `kLanes` blocks at once, one in each lane. Every sum is then in index order, whatever the vector width.
class ScaleSearch {
 public:
  ScaleSearch(const QuantizeTarget& target, Region region, Grid grid)
      : q_(target.q),
        importance_(target.fit->importance ? target.fit->importance->as<const float>() + region.col : nullptr),
        offsets_(search_offsets(q_.scheme)),
        region_(region),
        grid_(grid) {}

  /// Improves the blocks from `first` on.
  template <class T>
  void run(const Tile<T>& tile, Index first, const TileWorkspace& workspace) {
    locate(first);
    propose(workspace.stored + first, workspace.amax + first);
    const Block block = q_.scheme.block;
    for (Index row = 0; row < block.across; ++row) {
      for (Index col = 0; col < block.along; col += kLanes) {
        HWY_ALIGN float values[kLanes * kLanes];
        HWY_ALIGN float weights[kLanes * kLanes];
        gather(tile.data, tile.stride, row, col, values);
        if (importance_ != nullptr) {
          gather(importance_, 0, row, col, weights);
          add_errors<true>(values, weights);
        } else {
          add_errors<false>(values, nullptr);
        }
      }
    }
    choose(workspace.multipliers + first, workspace.stored + first);
  }

 private:
  static constexpr std::size_t kMostCandidates = 9;

  struct alignas(64) Candidate {
    u32 code[kLanes];
    float multiplier[kLanes];
    float step[kLanes];  // the scale, over the block's amax
    float error[kLanes];
  };

  void locate(Index first) {
    const float range = q_.scheme.two_level_rule().range();
    Index band = first / grid_.cols;
    Index block = first % grid_.cols;
    for (Index lane = 0; lane < kLanes; ++lane) {
      rows_[lane] = band << q_.row_shift;
      cols_[lane] = block << q_.col_shift;
      const Index line = region_.row + std::min(rows_[lane], region_.rows - 1);
      globals_[lane] = q_.globals != nullptr ? numerics::apply_global(1, q_.global(line), q_.global_form, range) : 1;
      if (++block == grid_.cols) {
        block = 0;
        ++band;
      }
    }
  }

  /// Errors are taken relative to the amax, so that their squares stay in range. A block of zeros, or one that is not
  /// finite, then has NaN errors, and keeps the rule's scale.
  void propose(const u32* stored, const float* amax) {
    const bool e8m0 = q_.scheme.scale_format == Format::kE8M0;
    const numerics::FormatSpec scale = q_.scheme.two_level_rule().scale;
    const int lowest = e8m0 ? 0 : (q_.scheme.rule == ScaleRule::kNvfp4Torchao ? 1 << scale.mantissa_bits : 1);
    const int highest = e8m0 ? 254 : static_cast<int>(numerics::saturate(scale, scale.max));
    for (Index lane = 0; lane < kLanes; ++lane) {
      norms_[lane] = numerics::is_finite(amax[lane]) ? 1 / amax[lane] : numerics::from_bits(numerics::kNanBits);
    }
    for (std::size_t i = 0; i < offsets_.size(); ++i) {
      Candidate& candidate = candidates_[i];
      const int offset = offsets_[i];
      const int floor = offset == 0 ? 0 : lowest;
      NYBBLE_INDEPENDENT_ITERATIONS
      for (Index lane = 0; lane < kLanes; ++lane) {
        const u32 code = numerics::smaller(numerics::larger(static_cast<int>(stored[lane]) + offset, floor), highest);
        const u32 as_e8m0 = numerics::to_bits(numerics::decode_e8m0(code));
        const u32 as_e4m3 = numerics::to_bits(numerics::decode_finite(scale, code));
        const float step = numerics::from_bits(e8m0 ? as_e8m0 : as_e4m3) * globals_[lane];
        candidate.code[lane] = code;
        candidate.multiplier[lane] = numerics::smaller(1 / step, numerics::kFloat32Max);
        candidate.step[lane] = step * norms_[lane];
        candidate.error[lane] = 0;
      }
    }
  }

  /// `kLanes` magnitudes of each block, from (`row`, `col`) within it, as one vector for each position.
  template <class T>
  void gather(const T* x, Index stride, Index row, Index col, float* out) const {
    U32s square[kLanes];
#pragma GCC unroll 16
    for (Index lane = 0; lane < kLanes; ++lane) {
      const Index present = rows_[lane] + row < region_.rows ? region_.cols - cols_[lane] - col : 0;
      const T* start = present > 0 ? x + (rows_[lane] + row) * stride + cols_[lane] + col : x;
      square[lane] = hn::BitCast(kU32, hn::Abs(load_floats(start, present)));
    }
    transpose_square(square);
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) {
      hn::Store(hn::BitCast(kF32, square[i]), kF32, out + i * kLanes);
    }
  }

  template <bool kWeighted>
  HWY_NOINLINE void add_errors(const float* HWY_RESTRICT values, const float* HWY_RESTRICT weights) {
    const numerics::FormatSpec f = numerics::spec(q_.scheme.format);
    for (Candidate& candidate : std::span(candidates_).first(offsets_.size())) {
      NYBBLE_INDEPENDENT_ITERATIONS
      for (Index lane = 0; lane < kLanes; ++lane) {
        float total = candidate.error[lane];
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          const float x = values[i * kLanes + lane];
          const u32 code = numerics::round_magnitude(f, numerics::saturated_bits(f, x * candidate.multiplier[lane]));
          const float error = numerics::decode_finite(f, code) * candidate.step[lane] - x * norms_[lane];
          total += kWeighted ? error * error * weights[i * kLanes + lane] : error * error;
        }
        candidate.error[lane] = total;
      }
    }
  }

  void choose(float* multipliers, u32* stored) const {
    F32s least = hn::Load(kF32, candidates_[0].error);
    F32s multiplier = hn::LoadU(kF32, multipliers);
    U32s code = hn::LoadU(kU32, stored);
    for (const Candidate& candidate : std::span(candidates_).first(offsets_.size()).subspan(1)) {
      const F32s error = hn::Load(kF32, candidate.error);
      const auto better = hn::Lt(error, least);
      least = hn::IfThenElse(better, error, least);
      multiplier = hn::IfThenElse(better, hn::Load(kF32, candidate.multiplier), multiplier);
      code = hn::IfThenElse(hn::RebindMask(kU32, better), hn::Load(kU32, candidate.code), code);
    }
    hn::StoreU(multiplier, kF32, multipliers);
    hn::StoreU(code, kU32, stored);
  }

  std::array<Candidate, kMostCandidates> candidates_{};
  const QuantizedMatrix& q_;
  const float* importance_;
  std::span<const int> offsets_;
  Region region_;
  Grid grid_;
  Index rows_[kLanes]{};  // where each lane's block starts in the tile
  Index cols_[kLanes]{};
  float globals_[kLanes]{};
  float norms_[kLanes]{};
};

/// Rounding up never clips, and never gives 0. Float16 stops at its top power of two, as a pow2 rule needs.
inline float round_scale_up(float scale, DType dtype) {
  if (dtype == DType::kBFloat16) {
    return numerics::from_bits((numerics::to_bits(scale) + 0xFFFFU) & 0xFFFF0000U);
  }
  const numerics::FormatSpec half = numerics::float16_spec();
  const float capped = numerics::smaller(scale, numerics::power_of_two(half.max_exponent()));
  const u32 code = numerics::round_magnitude(half, numerics::to_bits(capped));
  return numerics::decode_finite(half, numerics::decode_finite(half, code) < capped ? code + 1 : code);
}

template <class T>
HWY_NOINLINE void fit_scales(const Tile<T>& tile, const QuantizeTarget& target, Grid grid,
                             const TileWorkspace& workspace) {
  if (target.fit->search) {
    ScaleSearch search(target, tile.region, grid);
    for (Index first = 0; first < grid.count(); first += kLanes) {
      search.run(tile, first, workspace);
    }
  }
  for (Index i = 0; target.fit->scale_dtype != DType::kFloat32 && i < grid.count(); ++i) {
    if (numerics::is_finite(workspace.amax[i])) {
      const float scale = round_scale_up(numerics::from_bits(workspace.stored[i]), target.fit->scale_dtype);
      workspace.multipliers[i] = numerics::smaller(1 / scale, numerics::kFloat32Max);
      workspace.stored[i] = numerics::to_bits(scale);
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
