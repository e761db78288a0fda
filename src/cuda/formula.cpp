#include "core/formula.h"

#include "cuda/kernels/formula_arguments.h"
#include "cuda/producer.h"

namespace nybble::cuda {
namespace {

/// Returns whether its octets are aligned.
bool describe(const QuantizedTensor& q, FormulaInputConfig& config, FormulaInput& input) {
  const Encoded codes = encoded(q);
  config = {kCodes, 1, codes.encoding};
  input.q = codes.view;
  return is_aligned(codes.view.codes) && codes.view.pitch % (codes.encoding.is_packed() ? kOctet / 2 : kOctet) == 0;
}

bool describe(const TensorView& x, FormulaInputConfig& config, FormulaInput& input) {
  const Index step = x.strides[-1];
  config = {static_cast<int>(x.dtype), step == 0 || step == 1 ? static_cast<int>(step) : kAbsent};
  input.plain = {x.data, 1, x.shape[-1], 0, step};
  std::copy(x.strides.begin(), x.strides.end() - 1, input.strides);
  const auto keeps_alignment = [&](Index stride) { return stride * size_of(x.dtype) % 16 == 0; };
  return step != 1 || (is_aligned(x.data) && std::ranges::all_of(input.strides, keeps_alignment));
}

}  // namespace

void apply_formula(const Context& ctx, const Formula& formula, const Shape& shape, std::span<const Operand> inputs,
                   const Destination& destination) {
  const Queue queue(ctx);
  FormulaConfig config{formula.inputs, formula.results, shape.rank() - 1};
  FormulaConfig::Arguments arguments{{.cols = shape[-1], .aligned = 1}};
  FormulaArguments& source = arguments.source;
  std::copy(shape.begin(), shape.end() - 1, source.sizes);
  for (int i = 0; i < formula.inputs; ++i) {
    const bool aligned = inputs[i].quantized() != nullptr
                             ? describe(*inputs[i].quantized(), config.inputs[i], source.inputs[i])
                             : describe(inputs[i].plain(), config.inputs[i], source.inputs[i]);
    source.aligned &= aligned ? 1 : 0;
  }

  const auto launch = [&](const ProduceConfig& pass, const ProduceConfig::Arguments& pass_arguments) {
    config.produce = pass;
    arguments.produce = pass_arguments;
    const PlainView& out = pass_arguments.quantize.x;
    const Index blocks =
        pass.keeps_tile() ? tile_count(out) : ceil_div(out.rows * ceil_div(out.cols, kOctet), kThreads);
    queue.launch(config, blocks, arguments, pass.shared_bytes(), &formula);
  };
  const auto run = [&](Index split, const Destination& to) {
    source.split = split;
    Production(queue, to).run_with(launch);
  };
  formula.results == 2 ? produce_halves(queue, destination, run) : run(0, destination);
}

}  // namespace nybble::cuda
