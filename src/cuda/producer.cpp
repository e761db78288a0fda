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

void Production::run(ProduceConfig config, ProduceConfig::Arguments arguments, bool measured) const {
  const auto compute = [&](const QuantizerPass& pass) {
    config.quantize = pass.config;
    arguments.quantize = pass.arguments;
    queue_.launch(config, tile_count(pass.arguments.x), arguments, config.shared_bytes());
  };
  const Outputs& outputs = destination_.outputs;
  const Context& ctx = queue_.context();
  Tensor bands;
  if (outputs.row_sum) {
    bands = ctx.empty({ceil_div(values_.rows, ProduceConfig::kBandRows), values_.cols}, DType::kFloat32);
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
    outputs.plain ? launch(queue_, quantization_->casting()) : compute(quantization_->casting());
  }
  if (outputs.row_sum) {
    cuda::sum_rows(ctx, bands, *outputs.row_sum);
  }
}

}  // namespace nybble::cuda
