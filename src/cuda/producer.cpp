#include "cuda/producer.h"

#include "core/backend.h"

namespace nybble::cuda {

Production::Production(const Queue& queue, const Destination& destination)
    : queue_(queue),
      destination_(destination),
      copies_(destination.copies()),
      values_(destination.outputs.plain
                  ? matrix_of(*destination.outputs.plain)
                  : Matrix{nullptr, destination.dtype, destination.rows, destination.cols, destination.cols}) {
  if (!copies_.empty()) {
    quantization_.emplace(queue, values_, copies_, destination.options);
  }
}

void Production::run(const ProduceConfig& config, const ProduceConfig::Arguments& arguments, bool measured) const {
  const auto launch = [this](const ProduceConfig& pass, const ProduceConfig::Arguments& pass_arguments) {
    queue_.launch(pass, tile_count(pass_arguments.quantize.x), pass_arguments, pass.shared_bytes());
  };
  run_with(launch, config, arguments, measured);
}

void Production::run_with(const Launch& launch, ProduceConfig config, ProduceConfig::Arguments arguments,
                          bool measured) const {
  const auto compute = [&](const QuantizerPass& pass) {
    config.quantize = pass.config;
    arguments.quantize = pass.arguments;
    launch(config, arguments);
  };
  const Outputs& outputs = destination_.outputs;
  const Context& ctx = queue_.context();
  Tensor bands;
  if (outputs.row_sum) {
    bands = ctx.empty({ceil_div(values_.rows, kBandRows), values_.cols}, DType::kFloat32);
  }
  config.stores = outputs.plain ? 1 : 0;
  config.sums = outputs.row_sum ? 1 : 0;
  arguments.sums = bands.as<float>();

  if (!quantization_) {
    compute({{.dtype = static_cast<int>(values_.dtype)}, {.x = view_of(values_)}});
  } else if (measured || !quantization_->needs_measuring()) {
    compute(quantization_->casting());
  } else {
    compute(quantization_->measuring());
    config.sums = 0;
    // Computing the values again moves fewer bytes than storing and loading them would.
    outputs.plain ? cuda::launch(queue_, quantization_->casting()) : compute(quantization_->casting());
  }
  if (outputs.row_sum) {
    cuda::sum_rows(ctx, bands, *outputs.row_sum);
  }
}

void produce_halves(const Queue& queue, const Destination& destination,
                    const std::function<void(Index split, const Destination& to)>& run) {
  const Index half = destination.cols / 2;
  if (half % kOctet == 0) {
    run(half, destination);
    return;
  }
  const Tensor values = destination.outputs.plain
                            ? *destination.outputs.plain
                            : queue.context().empty({destination.rows, 2 * half}, destination.dtype);
  Tensor part = values;
  part.shape = {destination.rows, half};
  part.strides = {2 * half, 1};
  for (const Index col : {Index{0}, half}) {
    part.data = values.as<std::byte>() + col * size_of(values.dtype);
    run(col == 0 ? round_up(half, kOctet) : 0, {{.plain = part}, destination.dtype, destination.rows, half});
  }
  fill_from(queue.context(), values, destination);
}

}  // namespace nybble::cuda
