#include "nybble/optimizer.h"

#include <cmath>
#include <vector>

#include "core/optimizer.h"
#include "ops/common.h"

namespace nybble {
namespace {

void check_range(const char* op, const char* name, double value, double end = HUGE_VAL) {
  if (std::isnan(value) || value < 0 || value >= end) {
    throw ValueError(op, ": ", name, " is ", value, ", expected at least 0 and less than ", end);
  }
}

std::vector<UpdateEntry> entries_of(const Context& ctx, const char* op, std::span<const ParameterUpdate> updates,
                                    bool has_first_moment, bool has_second_moment) {
  std::vector<UpdateEntry> entries;
  entries.reserve(updates.size());
  for (const ParameterUpdate& update : updates) {
    if (update.first_moment.has_value() != has_first_moment || update.second_moment.has_value() != has_second_moment) {
      throw ValueError(op, ": expected each update to have ", has_first_moment ? "a" : "no", " first_moment and ",
                       has_second_moment ? "a" : "no", " second_moment");
    }
    UpdateEntry entry{.count = update.values.count()};
    const auto take = [&](UpdateEntry::Role role, const char* name, const TensorView& x) {
      check_values(op, name, x, ctx);
      if (x.shape != update.values.shape || !x.is_contiguous()) {
        throw ShapeError(op, ": ", name, " has shape ", x.shape, " and strides ", x.strides, ", expected a contiguous ",
                         update.values.shape);
      }
      entry.tensors[role] = x.data;
      entry.dtypes[role] = static_cast<numerics::u8>(x.dtype);
    };
    take(UpdateEntry::kValues, "values", update.values);
    take(UpdateEntry::kGradient, "gradient", update.gradient);
    if (update.first_moment) {
      take(UpdateEntry::kFirstMoment, "first_moment", *update.first_moment);
    }
    if (update.second_moment) {
      take(UpdateEntry::kSecondMoment, "second_moment", *update.second_moment);
    }
    if (update.rounded_copy) {
      take(UpdateEntry::kRoundedCopy, "rounded_copy", *update.rounded_copy);
    }
    if (entry.count > 0) {
      entries.push_back(entry);
    }
  }
  return entries;
}

/// The part of the rule that Adam and SGD share.
template <class Options>
UpdateRule rule_of(const char* op, const Options& options) {
  check_range(op, "learning_rate", options.learning_rate);
  check_range(op, "weight_decay", options.weight_decay);
  const double decoupled = options.decoupled_decay ? options.weight_decay : 0;
  return {.gradient_scale = static_cast<float>(options.gradient_scale),
          .decay_into_gradient = static_cast<float>(options.weight_decay - decoupled),
          .values_kept = static_cast<float>(1 - options.learning_rate * decoupled),
          .rate = static_cast<float>(options.learning_rate)};
}

}  // namespace

void adam_step(const Context& ctx, std::span<const ParameterUpdate> updates, const AdamOptions& options) {
  UpdateRule rule = rule_of("adam_step", options);
  check_range("adam_step", "beta1", options.beta1, 1);
  check_range("adam_step", "beta2", options.beta2, 1);
  check_range("adam_step", "epsilon", options.epsilon);
  if (options.step && *options.step < 1) {
    throw ValueError("adam_step: step is ", *options.step, ", expected 1 or more");
  }
  const auto correction = [&](double beta) {
    return options.step ? 1 - std::pow(beta, static_cast<double>(*options.step)) : 1;
  };
  rule.first_kept = static_cast<float>(options.beta1);
  rule.first_added = static_cast<float>(1 - options.beta1);
  rule.second_kept = static_cast<float>(options.beta2);
  rule.second_added = static_cast<float>(1 - options.beta2);
  rule.root_scale = static_cast<float>(1 / std::sqrt(correction(options.beta2)));
  rule.epsilon = static_cast<float>(options.epsilon);
  rule.rate = static_cast<float>(options.learning_rate / correction(options.beta1));
  backend::update_parameters(ctx, entries_of(ctx, "adam_step", updates, true, true), rule, true);
}

void sgd_step(const Context& ctx, std::span<const ParameterUpdate> updates, const SgdOptions& options) {
  UpdateRule rule = rule_of("sgd_step", options);
  check_range("sgd_step", "momentum", options.momentum);
  rule.first_kept = static_cast<float>(options.momentum);
  rule.first_added = static_cast<float>(1 - options.dampening);
  rule.look_ahead = options.nesterov ? rule.first_kept : 0;
  backend::update_parameters(ctx, entries_of(ctx, "sgd_step", updates, options.momentum > 0, false), rule, false);
}

}  // namespace nybble
