// Activations and gates, forward and backward, as producers of tiles.
#include "core/fused.h"
#include "cpu/quantize/producer.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/activation-inl.h"
#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

struct ActivatedPair {
  Pair value;
  Pair slope;
};

template <class Function>
HWY_INLINE ActivatedPair on_pair(Pair x, const Function& function) {
  const Activated low = function(x.low);
  const Activated high = function(x.high);
  return {{low.value, high.value}, {low.slope, high.slope}};
}

/// The two factors of a gate, or with `gate` alone an activation.
template <Activation kActivation>
struct PlainFactors {
  [[nodiscard]] HWY_INLINE ActivatedPair gate(Pair a) const {
    return on_pair(a, [](F32s x) NYBBLE_LAMBDA { return activate_with_slope<kActivation>(x); });
  }
  [[nodiscard]] HWY_INLINE ActivatedPair linear(Pair b) const { return {b, pair_of(1)}; }
};

struct ClampedFactors {
  GateClamp clamp;

  [[nodiscard]] HWY_INLINE ActivatedPair gate(Pair a) const {
    return on_pair(a, [&](F32s x) NYBBLE_LAMBDA { return capped_swish(x, clamp.alpha, clamp.limit); });
  }
  [[nodiscard]] HWY_INLINE ActivatedPair linear(Pair b) const {
    return on_pair(b, [&](F32s x) NYBBLE_LAMBDA { return clamped_linear(x, clamp.linear_offset, clamp.limit); });
  }
};

struct Inputs {
  Matrix a;
  Matrix b;     ///< with a gate, and else `a` again
  Matrix grad;  ///< of the output in the backward pass, and else `a` again
};

template <class Factors, bool kGated, bool kBackward>
class ActivationProducer final : public Producer {
 public:
  ActivationProducer(const Traits& traits, const Inputs& inputs, Factors factors)
      : Producer(traits), inputs_(inputs), factors_(factors) {}

  void fill(Region region, const Tiles& out, Region next) const override {
    const Factors factors = factors_;
    const bool bfloat16 = all_bfloat16(inputs_.a, inputs_.grad, out.left);
    for (Index row = 0; row < region.rows; ++row) {
      const Row a(inputs_.a, region.row + row, region.col);
      const Row b(inputs_.b, region.row + row, region.col);
      const Row grad(inputs_.grad, region.row + row, region.col);
      const Row next_a(inputs_.a, next.row + row, next.col);
      const Row next_b(inputs_.b, next.row + row, next.col);
      const Row next_grad(inputs_.grad, next.row + row, next.col);
      const Row left(out.left, row);
      const Row right(out.right, row);
      for_each_pair(region.cols, bfloat16, [&](auto place) NYBBLE_LAMBDA {
        const ActivatedPair gate = factors.gate(place.load(a));
        if constexpr (kGated && kBackward) {
          const ActivatedPair linear = factors.linear(place.load(b));
          const Pair incoming = place.load(grad);
          place.store(incoming * linear.value * gate.slope, left);
          place.store(incoming * gate.value * linear.slope, right);
        } else if constexpr (kGated) {
          place.store(gate.value * factors.linear(place.load(b)).value, left);
        } else if constexpr (kBackward) {
          place.store(place.load(grad) * gate.slope, left);
        } else {
          place.store(gate.value, left);
        }
        place.prefetch(next_a);
        if constexpr (kGated) {
          place.prefetch(next_b);
        }
        if constexpr (kBackward) {
          place.prefetch(next_grad);
        }
      });
    }
  }

 private:
  Inputs inputs_;
  Factors factors_;
};

void activate_tiles(const Context& ctx, const Matrix& x, const std::optional<Matrix>& grad, const Nonlinearity& f,
                    const Destination& destination) {
  const Inputs inputs{x, f.gated ? corner_of(x, {.col = x.cols / 2}) : x, grad.value_or(x)};
  const Producer::Traits traits{.cycles_per_element = 0.4, .twin_halves = f.gated && grad};
  const auto run = [&]<bool kGated, class Factors>(Factors factors) HWY_ATTR {
    if (grad) {
      produce(ctx, ActivationProducer<Factors, kGated, true>(traits, inputs, factors), destination);
    } else {
      produce(ctx, ActivationProducer<Factors, kGated, false>(traits, inputs, factors), destination);
    }
  };
  if (f.clamp) {
    run.operator()<true>(ClampedFactors{*f.clamp});
    return;
  }
  with_activation(f.activation, [&]<Activation kActivation>() HWY_ATTR {
    if (f.gated) {
      run.template operator()<true>(PlainFactors<kActivation>{});
    } else {
      run.template operator()<false>(PlainFactors<kActivation>{});
    }
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void apply_activation(const Context& ctx, const TensorView& x, const std::optional<TensorView>& grad_output,
                      const Nonlinearity& nonlinearity, const Destination& destination) {
  if (nonlinearity == Nonlinearity{} && !grad_output && !destination.outputs.plain && x.dtype == destination.dtype) {
    consume(ctx, matrix_of(x), destination);
    return;
  }
  const auto grad = grad_output ? std::optional(matrix_of(*grad_output)) : std::nullopt;
  NYBBLE_KERNEL(activate_tiles)(ctx, matrix_of(x), grad, nonlinearity, destination);
}

}  // namespace nybble::cpu
#endif
