// A recipe is a table: one scheme for each operand of a linear layer's three products.
#pragma once

#include "nybble/delayed_scaling.h"
#include "nybble/gemm.h"

namespace nybble {

struct SchemePair {
  Scheme rowwise;
  Scheme columnwise;

  bool operator==(const SchemePair&) const = default;
};

/// y = x w^T takes the row-wise input and weight; dx = dy w the row-wise gradient and column-wise weight;
/// dw = dy^T x the column-wise gradient and input.
struct NYBBLE_API Recipe {
  SchemePair input;
  SchemePair weight;
  SchemePair gradient;
  std::optional<DelayedScaling> delayed;
  NarrowCores narrow_cores = NarrowCores::kAuto;

  /// Throws ValueError unless every scheme is valid and the two operands of each product agree on the Hadamard
  /// transform.
  void validate() const;

  /// The recipe with `Scheme::on(chip)` applied to every scheme.
  [[nodiscard]] Recipe on(std::string_view chip) const;

  bool operator==(const Recipe&) const = default;
};

/// The recipe called `name`, in any letter case. Throws ValueError, listing the names, if there is none.
NYBBLE_API Recipe recipe(std::string_view name);
NYBBLE_API std::vector<std::string_view> recipe_names();

}  // namespace nybble
