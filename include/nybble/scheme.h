// A scheme says how a tensor is quantized. It is plain data: one quantizer and one GEMM serve them all.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>
#include <vector>

#include "nybble/error.h"
#include "nybble/numerics/scale_rules.h"

namespace nybble {

/// The elements that share a scale: `across` lines, `along` each of them.
struct Block {
  static constexpr int kWhole = 0;
  int across = kWhole;
  int along = kWhole;

  static constexpr Block tensor() { return {kWhole, kWhole}; }
  static constexpr Block row() { return {1, kWhole}; }
  /// `length` and `side` are powers of two from 16 to 256.
  static constexpr Block run(int length) { return {1, length}; }
  static constexpr Block square(int side) { return {side, side}; }

  bool operator==(const Block&) const = default;
};

/// What shares a second, float32 scale above the block scales.
enum class GlobalScope : std::uint8_t { kNone, kTensor, kRow };

enum class Rounding : std::uint8_t { kNearest, kStochastic };

/// Tries each block with its amax on 6 and on 4, and keeps the one with the smaller error of this kind.
enum class FourOverSix : std::uint8_t { kOff, kMae, kMse };

struct NYBBLE_API Scheme {
  Format format = Format::kE4M3;
  Block block;
  std::optional<Format> scale_format;  ///< none means float32
  ScaleRule rule = ScaleRule::kExact;
  GlobalScope global_scope = GlobalScope::kNone;
  float scale_max = 0;   ///< NVFP4 rules: the scale of the block that holds the global amax; 0 chooses it
  float amax_floor = 0;  ///< float32 scales: a smaller amax counts as this
  Rounding rounding = Rounding::kNearest;
  bool hadamard = false;  ///< transform each run of 16 along the blocks first
  FourOverSix four_over_six = FourOverSix::kOff;

  /// Throws ValueError, naming the field, unless the fields make sense together.
  void validate() const;

  /// The scheme as `chip` computes it: "gfx942" has FNUZ formats, and "gfx950", "sm_80" and later have the OCP ones.
  [[nodiscard]] Scheme on(std::string_view chip) const;

  /// Whether quantizing a matrix by rows and by columns gives the same codes.
  [[nodiscard]] bool is_symmetric() const {
    return block.across == block.along && !hadamard && rounding == Rounding::kNearest;
  }

  /// Whether delayed scaling can stand in for its scale rule.
  [[nodiscard]] bool can_be_delayed() const {
    return block == Block::tensor() && rule == ScaleRule::kExact && amax_floor == 0 && !hadamard &&
           numerics::spec(format).has_nan();
  }

  /// The constants of the two NVFP4 rules.
  [[nodiscard]] numerics::Nvfp4Rule two_level_rule() const;

  bool operator==(const Scheme&) const = default;
};

/// The scheme called `name`, in any letter case. Throws ValueError, listing the names, if there is none.
NYBBLE_API Scheme scheme(std::string_view name);
NYBBLE_API std::vector<std::string_view> scheme_names();

}  // namespace nybble
