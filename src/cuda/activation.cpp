#include "core/backend.h"
#include "core/fused.h"
#include "cuda/producer.h"

namespace nybble::cuda {
namespace {

void run(const Queue& queue, const ActivationConfig& config, const ActivationArguments& arguments,
         const Destination& destination) {
  Production(queue, destination).run({.activation = config}, {.activation = arguments});
}

/// A gate's backward pass whose second half starts inside a thread's octet. Each half takes a launch of its own.
Tensor differentiate_halves(const Queue& queue, const ActivationConfig& config, ActivationArguments arguments,
                            const Destination& destination) {
  const Index half = arguments.split;
  Tensor values = destination.outputs.plain ? *destination.outputs.plain
                                            : queue.context().empty({destination.rows, 2 * half}, destination.dtype);
  Tensor part = values;
  part.shape = {destination.rows, half};
  part.strides = {2 * half, 1};
  for (const Index col : {Index{0}, half}) {
    part.data = values.as<std::byte>() + col * size_of(values.dtype);
    arguments.split = col == 0 ? round_up(half, kOctet) : 0;
    run(queue, config, arguments, {{.plain = part}, destination.dtype, destination.rows, half});
  }
  return values;
}

}  // namespace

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
  const ActivationArguments arguments{view_of(a),  view_of(b),  view_or_nothing(grad_output), a.cols,
                                      clamp.limit, clamp.alpha, clamp.linear_offset};
  if (nonlinearity.gated && grad_output && a.cols % kOctet != 0) {
    fill_from(ctx, differentiate_halves(queue, config, arguments, destination), destination);
  } else {
    run(queue, config, arguments, destination);
  }
}

}  // namespace nybble::cuda
