#include "core/fused.h"

namespace nybble::cuda {

void apply_activation(const Context&, const TensorView&, const std::optional<TensorView>&, const Nonlinearity&,
                      const Destination&) {
  throw DeviceError("activation: there is no GPU kernel yet");
}

void apply_norm(const Context&, const TensorView&, const Norm&, const TensorView&, const Destination&) {
  throw DeviceError("norm: there is no GPU kernel yet");
}

void differentiate_norm(const Context&, const NormBackwardInputs&, const Norm&, const NormGradients&) {
  throw DeviceError("norm_backward: there is no GPU kernel yet");
}

}  // namespace nybble::cuda
