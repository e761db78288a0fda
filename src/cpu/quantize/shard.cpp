#include "core/shard.h"

#include <cstring>

#include "cpu/quantize/tile_quantizer.h"

namespace nybble::cpu {

void measure_shard(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                   std::span<const Tensor> amaxes) {
  const TileQuantizer quantizer(ctx, outputs, {}, TileWidth::kWide);
  quantizer.measure_all(matrix_of(x));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (amaxes[i].data != nullptr) {
      std::memcpy(amaxes[i].data, quantizer.amaxes(i), amaxes[i].nbytes());
    }
  }
}

void cast_shard(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                const QuantizeOptions& options, std::span<const Tensor> amaxes) {
  const TileQuantizer quantizer(ctx, outputs, options, TileWidth::kWide);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (amaxes[i].data != nullptr) {
      std::memcpy(quantizer.amaxes(i), amaxes[i].data, amaxes[i].nbytes());
    }
  }
  quantizer.finish_measuring();
  quantizer.cast_all(matrix_of(x));
}

}  // namespace nybble::cpu
