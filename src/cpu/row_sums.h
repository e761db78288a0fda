#pragma once

#include "core/matrix.h"

namespace nybble::cpu {

/// The sum of a matrix over its rows. Those of a fixed band are added in order, and then the bands, so neither threads
/// nor tiles change a bit.
class RowSums {
 public:
  static constexpr Index kBandRows = 64;
  static constexpr Index kStripCols = 1024;  ///< that one thread finishes

  RowSums(const Context& ctx, Index rows, Index cols);

  /// Adds a tile whose element (0, 0) starts `region`, on a multiple of 64 columns. The tiles above it in its band
  /// must have been added.
  void add(const Matrix& values, Region region) const;
  /// For a kernel that adds rows itself: the zeroed sums of a band, padded to a multiple of 64.
  [[nodiscard]] float* start_band(Index band) const {
    std::fill_n(sums_of(band), sums_.shape[1], 0.0F);
    return sums_of(band);
  }

  void finish(const TensorView& out) const;

 private:
  [[nodiscard]] float* sums_of(Index band) const { return sums_.as<float>() + band * sums_.shape[1]; }

  const Context& ctx_;
  Tensor sums_;
};

}  // namespace nybble::cpu
