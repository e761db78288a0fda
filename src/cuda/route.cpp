#include "cuda/route.h"

namespace nybble::cuda {
namespace {

constexpr std::size_t kCublasWithRowAndBlockScales = 120900;
constexpr std::size_t kCublasWithSoundMx = 120804;  // before it, the heuristic cache confuses MXFP8 with plain FP8
constexpr std::size_t kCublasWithSoundNvfp4OnSm103 = 130300;  // that of CUDA 13.2

bool is_fp8(const Scheme& s) { return s.format == Format::kE4M3 || s.format == Format::kE5M2; }

bool is_whole_line_fp8(const Scheme& s) { return is_fp8(s) && s.block.along == Block::kWhole && !s.scale_format; }

bool is_block_fp8(const Scheme& s) { return is_fp8(s) && s.block.along == 128 && !s.scale_format; }

bool has_power_of_two_scales(const RouteOperand& x) {
  return x.scheme->scale_format == Format::kE8M0 || (x.scheme->rule == ScaleRule::kPow2 && x.scales_are_ours);
}

bool widens_to_mxfp8(const RouteOperand& x) {
  const Scheme& s = *x.scheme;
  const bool fits_e4m3 = s.format == Format::kE2M1 || s.format == Format::kE2M3 || s.format == Format::kE3M2;
  return (is_fp8(s) || fits_e4m3) && has_power_of_two_scales(x) && (s.block.along >= 32 || s.block == Block::row());
}

bool is_nvfp4(const Scheme& s) {
  return s.format == Format::kE2M1 && s.block.along == 16 && s.scale_format == Format::kE4M3;
}

bool is_mxfp4(const Scheme& s) {
  return s.format == Format::kE2M1 && s.block.along != Block::kWhole && s.scale_format == Format::kE8M0;
}

std::optional<Route> narrow_route(const RouteOperand& left, const RouteOperand& right, Platform platform,
                                  NarrowCores cores) {
  const Scheme& a = *left.scheme;
  const Scheme& w = *right.scheme;
  if (platform.capability < 89 || (a.format == Format::kE5M2 && w.format == Format::kE5M2)) {
    return std::nullopt;
  }
  const bool hopper = platform.capability == 90 && platform.cublas_version >= kCublasWithRowAndBlockScales;
  const bool blackwell = platform.capability >= 100 && platform.cublas_version >= kCublasWithSoundMx;
  if (hopper && is_block_fp8(a) && is_block_fp8(w) && (a.block.across == 1 || w.block.across == 1)) {
    return Route::kBlockFp8;
  }
  if (blackwell && widens_to_mxfp8(left) && widens_to_mxfp8(right)) {
    return Route::kMxFp8;
  }
  if (is_whole_line_fp8(a) && is_whole_line_fp8(w)) {
    return hopper && a.block == Block::row() && w.block == Block::row() ? Route::kRowFp8 : Route::kTensorFp8;
  }
  if (blackwell && is_nvfp4(a) && is_nvfp4(w) &&
      (platform.capability != 103 || platform.cublas_version >= kCublasWithSoundNvfp4OnSm103)) {
    return Route::kNvfp4;
  }
  if (cores == NarrowCores::kRegroup && is_mxfp4(a) && is_mxfp4(w)) {
    return Route::kRegroupedFp8;
  }
  return std::nullopt;
}

Route wide_route(const RouteOperand& a, const RouteOperand& w) {
  if (a.scheme != nullptr || w.scheme != nullptr) {
    return Route::kFloat32;
  }
  if (a.dtype == DType::kFloat16 && w.dtype == DType::kFloat16) {
    return Route::kFloat16;
  }
  const auto fits_tf32 = [](const RouteOperand& x) {
    return x.dtype != DType::kFloat32 || x.precision != Precision::kFloat32;
  };
  return fits_tf32(a) && fits_tf32(w) ? Route::kTf32 : Route::kFloat32;
}

}  // namespace

bool RouteOperand::fits_bfloat16() const {
  const bool has_such_parts = precision != Precision::kFloat32 && !numerics::has_tf32_parts(precision);
  return scheme != nullptr ? blocks_follow_sum : dtype == DType::kBFloat16 || has_such_parts;
}

bool RouteOperand::needs_scaled_sums() const {
  return scheme != nullptr && scheme->block.along != Block::kWhole && !scheme->scale_format &&
         !has_power_of_two_scales(*this);
}

Route choose_route(const RouteOperand& a, const RouteOperand& w, Platform platform, NarrowCores narrow_cores) {
  if (!a.fits_bfloat16() || !w.fits_bfloat16()) {
    return wide_route(a, w);
  }
  const bool contiguous = a.sum_is_contiguous && w.sum_is_contiguous;
  if (narrow_cores != NarrowCores::kNever && contiguous && a.scheme != nullptr && w.scheme != nullptr) {
    if (const std::optional<Route> route = narrow_route(a, w, platform, narrow_cores)) {
      return *route;
    }
  }
  if (a.needs_scaled_sums() || w.needs_scaled_sums()) {
    const bool is_split = numerics::part_count(a.precision) + numerics::part_count(w.precision) > 2;
    return contiguous && !is_split ? Route::kScaledBFloat16 : Route::kFloat32;
  }
  return Route::kBFloat16;
}

std::string_view name_of(Route route) {
  constexpr std::string_view kNames[] = {"fp8",  "fp8 rows",    "fp8 blocks", "mxfp8", "nvfp4", "fp8 regrouped",
                                         "bf16", "bf16 scaled", "fp32",       "fp16",  "tf32"};
  return kNames[static_cast<int>(route)];
}

}  // namespace nybble::cuda
