#include "nybble/recipe.h"

#include "core/named_table.h"

namespace nybble {
namespace {

SchemePair both(const Scheme& scheme) { return {scheme, scheme}; }

Recipe uniform(const Scheme& scheme) { return {both(scheme), both(scheme), both(scheme), std::nullopt}; }

// Gradients need range more than precision, so under one scale a tensor they take E5M2.
Recipe hybrid(std::optional<DelayedScaling> delayed) {
  Scheme gradient = scheme("fp8");
  gradient.format = Format::kE5M2;
  return {both(scheme("fp8")), both(scheme("fp8")), both(gradient), delayed};
}

Recipe row_scaling() {
  Scheme row = scheme("fp8_row");
  row.rule = ScaleRule::kPow2;
  return uniform(row);
}

Recipe with_square_weight(const char* name, const char* square_name) {
  Recipe recipe = uniform(scheme(name));
  recipe.weight = both(scheme(square_name));
  return recipe;
}

Recipe nvfp4() {
  Recipe recipe = with_square_weight("nvfp4", "nvfp4_2d");
  recipe.gradient.rowwise.rounding = recipe.gradient.columnwise.rounding = Rounding::kStochastic;
  recipe.gradient.columnwise.hadamard = recipe.input.columnwise.hadamard = true;
  return recipe;
}

const NamedTable<Recipe>& recipes() {
  static const NamedTable<Recipe> table = {
      {"fp8_delayed", hybrid(DelayedScaling{})},
      {"fp8", hybrid(std::nullopt)},
      {"fp8_row", row_scaling()},
      {"fp8_block", with_square_weight("fp8_block", "fp8_block2d")},
      {"mxfp8", uniform(scheme("mxfp8"))},
      {"mxfp4", uniform(scheme("mxfp4"))},
      {"nvfp4", nvfp4()},
  };
  return table;
}

void check_product(const char* name, const Scheme& a, const Scheme& b) {
  a.validate();
  b.validate();
  if (a.hadamard != b.hadamard) {
    throw ValueError("recipe: only one operand of the ", name, " product has the Hadamard transform, expected both");
  }
}

}  // namespace

void Recipe::validate() const {
  check_product("forward", input.rowwise, weight.rowwise);
  check_product("input gradient", gradient.rowwise, weight.columnwise);
  check_product("weight gradient", gradient.columnwise, input.columnwise);
  if (delayed) {
    delayed->validate();
    for (const SchemePair* pair : {&input, &weight, &gradient}) {
      if (pair->rowwise.format != pair->columnwise.format) {
        throw ValueError("recipe: delayed scaling keeps one scale a tensor, so both copies need the same format");
      }
      if (!pair->rowwise.can_be_delayed() || !pair->columnwise.can_be_delayed()) {
        throw ValueError(
            "recipe: delayed scaling needs one exact scale a tensor, so no power_2_scale, amax_epsilon or "
            "random_hadamard_transform, and a format that has a NaN");
      }
    }
  }
}

Recipe Recipe::on(std::string_view chip) const {
  Recipe result = *this;
  for (SchemePair* pair : {&result.input, &result.weight, &result.gradient}) {
    *pair = {pair->rowwise.on(chip), pair->columnwise.on(chip)};
  }
  return result;
}

Recipe recipe(std::string_view name) { return recipes().find("recipe", name); }

std::vector<std::string_view> recipe_names() { return recipes().names(); }

}  // namespace nybble
