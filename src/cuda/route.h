// Which tensor cores a product runs on. Plain functions of schemes and the chip, which need no GPU.
#pragma once

#include "nybble/matmul.h"

namespace nybble::cuda {

enum class Route : std::uint8_t {
  kTensorFp8,       ///< cuBLASLt, one scale an operand; scales for rows are applied afterwards
  kRowFp8,          ///< cuBLASLt, one scale a line
  kBlockFp8,        ///< cuBLASLt, float32 scales for blocks of 128
  kMxFp8,           ///< cuBLASLt; MXFP4, MXFP6 and power-of-two blocks widen to it exactly
  kNvfp4,           ///< cuBLASLt
  kRegroupedFp8,    ///< MXFP4 as E4M3 with a scale a line
  kBFloat16,        ///< both operands decoded, exactly
  kScaledBFloat16,  ///< the same on nybble's kernel, which scales partial sums
  kFloat32,
  kFloat16,
  kTf32,  ///< the operands are rounded first, so cuBLASLt has nothing left to round
};

struct RouteOperand {
  const Scheme* scheme = nullptr;  ///< null for a plain operand
  DType dtype = DType::kFloat32;
  bool blocks_follow_sum = true;
  bool sum_is_contiguous = true;
  /// Whether nybble's quantizer made the scales. Others may not be the powers of two that their scheme says.
  bool scales_are_ours = true;
  Precision precision = Precision::kFloat32;  ///< how a float32 operand is cut into parts

  [[nodiscard]] bool fits_bfloat16() const;
  /// Whether it has block scales that a bfloat16 value cannot take in exactly.
  [[nodiscard]] bool needs_scaled_sums() const;
};

struct Platform {
  int capability;
  std::size_t cublas_version;  ///< 120901 for 12.9.1
};

Route choose_route(const RouteOperand& a, const RouteOperand& w, Platform platform, NarrowCores narrow_cores);

/// Whether it takes the codes of both operands.
constexpr bool is_narrow(Route route) { return route < Route::kBFloat16; }

std::string_view name_of(Route route);

}  // namespace nybble::cuda
