// Decodes every rank's message, reduces them and encodes the result, all in registers. A thread takes one run, and a
// block one frame. The messages may lie on other GPUs.
#pragma once

#include "cuda/kernels/collective_arguments.h"
#include "cuda/kernels/wire.h"
#include "nybble/numerics/random.h"

namespace nybble::cuda {

template <RelayConfig kConfig>
class RunRelay {
  static constexpr WireConfig kFrom = kConfig.from;
  static constexpr WireConfig kTo = kConfig.to;
  static constexpr Encoding kEncoding = kTo.encoding;
  static constexpr auto kFormat = static_cast<Format>(kEncoding.format);
  static constexpr auto kRule = static_cast<ScaleRule>(kConfig.rule);
  static constexpr bool kOneScale = kEncoding.along_shift == kWhole;

 public:
  NYBBLE_DEVICE explicit RunRelay(const RelayConfig::Arguments& arguments)
      : all_(arguments), first_(global_thread_index() * kRun) {}

  /// Threads past the end hold zeros, and stay for the shuffles.
  NYBBLE_DEVICE void run() const {
    Run values = {};
    if (first_ < all_.count) {
      reduce(values);
    }
    if (all_.measured != nullptr) {
      measure(values);
    }
    if constexpr (kTo.scaled != 0) {
      quantize(values);
    } else if (all_.message != nullptr) {
      store_plain<kTo>(all_.message, first_, all_.count, values);
    }
    if (all_.values != nullptr) {
      store_plain<kTo>(all_.values, first_, all_.count, values);
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE const u8* source(int rank) const {
    if (all_.ranks <= kListedRanks) {
      return all_.sources[rank];
    }
    return rank == all_.odd_rank ? all_.sources[1] : all_.sources[0] + rank * all_.stride;
  }

  [[nodiscard]] NYBBLE_DEVICE float rounded(float x) const { return all_.in_float16 != 0 ? to_float16(x) : x; }

  [[nodiscard]] NYBBLE_DEVICE float combined(float total, float term) const {
    if (all_.op < kMax) {
      return rounded(total + rounded(term));
    }
    return numerics::is_nan(term) || (all_.op == kMax ? term > total : term < total) ? term : total;
  }

  NYBBLE_DEVICE void reduce(Run& totals) const {
    NYBBLE_UNROLL_BY(2)
    for (int rank = 0; rank < all_.ranks; ++rank) {
      Run terms;
      load_message<kFrom>(source(rank), all_.from, first_, all_.count, terms);
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        totals[i] = rank == 0 ? rounded(terms[i]) : combined(totals[i], terms[i]);
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float total = all_.op == kAvg ? totals[i] / static_cast<float>(all_.ranks) : totals[i];
      totals[i] = first_ + i < all_.count ? total : 0;
    }
  }

  NYBBLE_DEVICE void measure(const Run& values) const {
    Run seen;
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      seen[i] = values[i];
    }
    const u32 amax = block_max(prepare<kConfig.measures_hadamard != 0>(seen), reinterpret_cast<u32*>(shared_memory()));
    if (thread_index() == 0) {
      atomic_max(all_.measured, amax);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::Nvfp4Rule two_levels() const {
    return {numerics::spec(kFormat), numerics::spec(static_cast<Format>(numerics::larger(kEncoding.scale_format, 0))),
            all_.to.scale_max};
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::BlockScale four_or_six(const Run& values, float amax, float global) const {
    const numerics::BlockScale candidates[] = {two_levels().candidate(amax, global, 1.0F),
                                               two_levels().candidate(amax, global, 1.5F)};
    float totals[2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kRun; ++i) {
      const float error = two_levels().error(values[i / 2], candidates[i % 2], global);
      totals[i % 2] += kConfig.four_over_six == 2 ? error * error : error;
    }
    return totals[1] < totals[0] ? candidates[1] : candidates[0];
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::BlockScale scale_of(const Run& values, float amax, float global) const {
    if constexpr (kConfig.four_over_six != 0) {
      return four_or_six(values, amax, global);
    } else if constexpr (kRule == ScaleRule::kNvfp4) {
      return two_levels()(amax, global);
    } else if constexpr (kRule == ScaleRule::kNvfp4Torchao) {
      return two_levels().torchao(amax, global);
    } else if constexpr (kEncoding.scale_format != kAbsent) {
      return numerics::MxRule<kRule>{numerics::spec(kFormat)}(amax);
    } else {
      return numerics::Float32Rule{numerics::spec(kFormat).max, all_.amax_floor, all_.largest_multiplier,
                                   kRule == ScaleRule::kPow2}(amax);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE CodeRun encode(const Run& values, float multiplier) const {
    CodeRun codes{};
    if constexpr (kConfig.stochastic != 0) {
      const auto [x, y, z, w] = numerics::rounding_bits(all_.seed, 0, all_.first_frame + block_index(), thread_index());
      const CodeRun random{{x, y, z, w}};
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        codes.words[i / 4] |=
            numerics::saturate_stochastically(numerics::spec(kFormat), values[i] * multiplier, code_at(random, i))
            << (i % 4 * 8);
      }
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; i += 2) {  // a NaN's code does not matter, since its scale is NaN
        codes.words[i / 4] |= saturate_pair<kFormat>(values[i] * multiplier, values[i + 1] * multiplier) << (i % 4 * 8);
      }
    }
    return codes;
  }

  /// Leaves in `values` what the codes stand for.
  NYBBLE_DEVICE void quantize(Run& values) const {
    constexpr int kLanes = kOneScale ? 1 : (1 << (kOneScale ? 0 : kEncoding.along_shift)) / kRun;
    const u32 of_block = lanes_max<kLanes>(prepare<kTo.hadamard != 0>(values));
    float global = 1;
    if constexpr (kEncoding.global_form != kAbsent) {
      global = numerics::stored_global(two_levels(), *all_.amax, static_cast<GlobalForm>(kEncoding.global_form));
    }
    const numerics::BlockScale scale = scale_of(values, kOneScale ? *all_.amax : numerics::from_bits(of_block), global);
    const CodeRun codes = encode(values, scale.multiplier);
    if (all_.message != nullptr && first_ < all_.count) {
      store_message<kTo>(all_.message, all_.to, first_, codes, scale.stored, global);
    }
    restore<kTo>(codes, scale.stored, global, all_.to, values);
  }

  const RelayConfig::Arguments& all_;
  i64 first_;
};

template <RelayConfig kConfig>
NYBBLE_DEVICE void relay(const RelayConfig::Arguments& arguments) {
  RunRelay<kConfig>(arguments).run();
}

}  // namespace nybble::cuda
