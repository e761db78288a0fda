#include "nybble/delayed_scaling.h"

#include "ops/common.h"

namespace nybble {

void DelayedScaling::validate() const {
  if (history_length < 1 || history_length > kMaxHistoryLength) {
    throw ValueError("delayed scaling: the amax history length is ", history_length, ", expected 1 to ",
                     kMaxHistoryLength);
  }
  if (margin < -64 || margin > 64) {
    throw ValueError("delayed scaling: margin is ", margin, ", expected -64 to 64");
  }
}

void update_delayed_scale(const Context& ctx, const TensorView& history, const TensorView& multiplier, Format format,
                          const DelayedScaling& settings) {
  update_delayed_scales(ctx, std::array{DelayedUpdate{history, multiplier, format}}, settings);
}

void update_delayed_scales(const Context& ctx, std::span<const DelayedUpdate> updates, const DelayedScaling& settings) {
  settings.validate();
  for (const DelayedUpdate& update : updates) {
    check_state("update_delayed_scale", "history", update.history, settings.history_length, ctx);
    check_state("update_delayed_scale", "multiplier", update.multiplier, 1, ctx);
  }
  backend::update_delayed_scales(ctx, updates, settings);
}

}  // namespace nybble
