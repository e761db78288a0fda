#include "core/fused.h"
#include "cuda/producer.h"

namespace nybble::cuda {

void apply_activation(const Context& ctx, const TensorView& x, const std::optional<TensorView>& grad_output,
                      const Nonlinearity& nonlinearity, const Destination& destination) {
  const Queue queue(ctx);
  const ActivationConfig config{static_cast<int>(x.dtype), dtype_or_absent(grad_output),
                                static_cast<int>(nonlinearity.activation), nonlinearity.gated ? 1 : 0,
                                nonlinearity.clamp ? 1 : 0};
  Matrix a = matrix_of(x);
  a.cols /= nonlinearity.gated ? 2 : 1;
  Matrix b = a;
  b.data = a.at(0, a.cols);
  const GateClamp clamp = nonlinearity.clamp.value_or(GateClamp{});
  const auto run = [&](Index split, const Destination& to) {
    const ActivationArguments arguments{view_of(a),  view_of(b),  view_or_nothing(grad_output), split,
                                        clamp.limit, clamp.alpha, clamp.linear_offset};
    Production(queue, to).run({.activation = config}, {.activation = arguments});
  };
  nonlinearity.gated&& grad_output ? produce_halves(queue, destination, run) : run(a.cols, destination);
}

}  // namespace nybble::cuda
