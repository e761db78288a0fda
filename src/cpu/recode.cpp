// Codes under given scales, with GPTQ's error feedback. Rows are independent, so each lane takes one, and a thread
// takes a panel of them through all the columns. Sums are in a fixed order with no FMA, so every target agrees.
#include "core/fit.h"
#include "cpu/interruption.h"
#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recode.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kVectors = kChunk / kLanes;
constexpr Index kGroup = kLanes == 16 ? 4 : 2;  // columns whose sums fit the registers

/// `kChunk` rows. Each buffer holds one run of `kChunk` values for each column.
class Panel {
 public:
  Panel(const QuantizedMatrix& q, const ErrorFeedback* feedback, Index first_row, float* slab)
      : q_(q),
        feedback_(feedback),
        first_row_(first_row),
        rows_(std::min(kChunk, q.rows - first_row)),
        values_(slab),
        errors_(values_ + q.cols * kChunk),
        scales_(errors_ + q.cols * kChunk) {}

  static Index slab_floats(const QuantizedMatrix& q) { return (2 * q.cols + q.scale_cols) * kChunk; }

  void recode(const Matrix& x) {
    read_region(x.transposed(), {0, first_row_, q_.cols, rows_}, values_, kChunk);
    read_scales();
    for (Index first = 0; first < q_.cols; first += kGroup) {
      HWY_ALIGN float gains[kGroup][kChunk] = {};
      if (feedback_ != nullptr) {
        sum_earlier_errors(first, gains);
      }
      for (Index turn = first; turn < std::min(first + kGroup, q_.cols); ++turn) {
        float* gain = gains[turn - first];
        for (Index earlier = first; feedback_ != nullptr && earlier < turn; ++earlier) {
          for (Index row = 0; row < kChunk; ++row) {
            gain[row] += errors_[earlier * kChunk + row] * factors_of(turn)[earlier];
          }
        }
        round_column(turn, gain);
      }
    }
    store_codes();
  }

 private:
  [[nodiscard]] const float* factors_of(Index turn) const {
    return feedback_->factors.as<const float>() + std::min(turn, q_.cols - 1) * q_.cols;
  }

  void read_scales() {
    const ScaleReader scales(q_);
    const float range = q_.scheme.two_level_rule().range();
    for (Index i = 0; i < kChunk; ++i) {
      const Index row = first_row_ + std::min(i, rows_ - 1);
      for (Index block = 0; block < q_.scale_cols; ++block) {
        const float scale = scales[q_.scale_index(row, 0) + block];
        scales_[block * kChunk + i] =
            q_.globals != nullptr ? numerics::apply_global(scale, q_.global(row), q_.global_form, range) : scale;
      }
    }
  }

  /// What the columns before turn `first` give to those of the `kGroup` turns from it. Nearly all the time goes here.
  HWY_NOINLINE void sum_earlier_errors(Index first, float (*gains)[kChunk]) const {
    F32s sums[kGroup][kVectors];
    const float* factors[kGroup];
#pragma GCC unroll 4
    for (Index j = 0; j < kGroup; ++j) {
      factors[j] = factors_of(first + j);
      std::fill_n(sums[j], kVectors, hn::Zero(kF32));
    }
    for (Index earlier = 0; earlier < first; ++earlier) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        const F32s error = hn::Load(kF32, errors_ + earlier * kChunk + v * kLanes);
#pragma GCC unroll 4
        for (Index j = 0; j < kGroup; ++j) {
          sums[j][v] = hn::Add(sums[j][v], hn::Mul(error, hn::Set(kF32, factors[j][earlier])));
        }
      }
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kGroup * kVectors; ++i) {
      hn::Store(sums[i / kVectors][i % kVectors], kF32, gains[i / kVectors] + i % kVectors * kLanes);
    }
  }

  /// Leaves the column's codes where its values were.
  void round_column(Index turn, const float* gain) {
    const numerics::FormatSpec f = numerics::spec(q_.scheme.format);
    const Index col = feedback_ != nullptr ? feedback_->order[turn] : turn;
    const float* scale = scales_ + (col >> q_.col_shift) * kChunk;
    float* value = values_ + col * kChunk;
    float* error = errors_ + turn * kChunk;
    NYBBLE_INDEPENDENT_ITERATIONS
    for (Index row = 0; row < kChunk; ++row) {
      const float target = gain[row] != 0 ? value[row] + gain[row] : value[row];  // keeps the sign of a zero
      const float scaled = target / numerics::larger(scale[row], 0x1p-149F);
      const u32 code = numerics::round_magnitude(f, numerics::saturated_bits(f, scaled));
      error[row] = value[row] - __builtin_copysignf(numerics::decode_finite(f, code), scaled) * scale[row];
      value[row] = numerics::from_bits(numerics::with_sign_of(f, code, scaled));
    }
  }

  void store_codes() const {
    const auto code = [&](Index row, Index col)
                          HWY_ATTR { return col < q_.cols ? numerics::to_bits(values_[col * kChunk + row]) : 0; };
    constexpr Index kStrip = 64;  // columns that stay in L1
    for (Index start = 0; start < q_.cols; start += kStrip) {
      for (Index row = 0; row < rows_; ++row) {
        u8* out = q_.codes_at(first_row_ + row, start);
        for (Index col = start; col < std::min(start + kStrip, q_.cols); col += q_.is_packed() ? 2 : 1) {
          *out++ = static_cast<u8>(q_.is_packed() ? code(row, col) | code(row, col + 1) << 4 : code(row, col));
        }
      }
    }
  }

  const QuantizedMatrix q_;
  const ErrorFeedback* feedback_;
  Index first_row_;
  Index rows_;
  float* values_;
  float* errors_;  // in the order of the turns
  float* scales_;
};

void recode_panels(const Context& ctx, const Matrix& x, const ErrorFeedback* feedback, const QuantizedMatrix& q) {
  const double cycles_each = 3 + (feedback != nullptr ? static_cast<double>(q.cols) / (2 * kLanes) : 0);
  const double cycles = cycles_each * static_cast<double>(q.rows * q.cols);
  const int threads = threads_for(ctx, cycles);
  Interruption interruption(cycles);
  const Scratch scratch(ctx, threads, Panel::slab_floats(q) * size_of(DType::kFloat32));
  parallel_for(threads, ceil_div(q.rows, kChunk), [&](Index panel, int thread) HWY_ATTR {
    if (!interruption.is_requested()) {
      Panel(q, feedback, panel * kChunk, scratch.of<float>(thread)).recode(x);
    }
  });
  interruption.rethrow();
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void recode(const Context& ctx, const TensorView& x, const std::optional<ErrorFeedback>& feedback,
            const QuantizedTensor& out) {
  NYBBLE_KERNEL(recode_panels)(ctx, matrix_of(x), feedback ? &*feedback : nullptr, matrix_of(out));
}

}  // namespace nybble::cpu
#endif
