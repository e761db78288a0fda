// The CPU's one quantizer. It takes a matrix from memory, or tile by tile from a kernel that is computing it.
#pragma once

#include <array>

#include "cpu/quantize/tiling.h"
#include "nybble/quantize.h"

namespace nybble::cpu {

/// The tiles that the caller is able to give.
enum class TileWidth : std::uint8_t {
  kNarrow,
  kWide,      ///< hundreds of columns, so that large outputs can bypass the cache
  kWholeRows  ///< even whole rows if `needs().whole_rows` asks, so that a scale for each row takes no measuring
};

/// Values on their way to the quantizer.
struct SourceTile {
  Matrix values;  ///< of the outputs' dtype, or float32 that has been rounded to it; element (0, 0) starts `region`
  Region region;  ///< in the whole matrix
  Region next;    ///< optional: the tile that this thread will take next
  Lookahead lookahead;  ///< optional: memory to fetch meanwhile
};

/// Fills one or two quantized tensors of one shape, which is not empty. If `needs_measuring()`, first `measure` every
/// tile and `finish_measuring`. Then `cast` every tile once. Threads may do either at the same time, inside
/// `parallel_for`, each with its own workspace. How the matrix is cut changes no bit.
class TileQuantizer {
 public:
  /// The outputs must outlive this.
  TileQuantizer(const Context& ctx, std::span<const QuantizedTensor* const> outputs, const QuantizeOptions& options,
                TileWidth width = TileWidth::kNarrow);

  /// Makes the scales of the first output follow `options`, which must outlive this. Call it before measuring.
  void fit_scales(const FitOptions& options);

  /// Whether an amax spans tiles.
  [[nodiscard]] bool needs_measuring() const { return request_count_ != 0; }
  /// Each tile starts on a multiple of `needs().rows` and `needs().cols`, and ends on one or at the matrix's edge.
  [[nodiscard]] const TileNeeds& needs() const { return needs_; }
  /// For tiles of up to `rows` by `cols`. A workspace is aligned to 64 bytes.
  [[nodiscard]] Index workspace_bytes(Index rows, Index cols) const;

  /// These two take a single matrix, not a stack.
  void measure(const SourceTile& tile, std::byte* workspace) const;
  void cast(const SourceTile& tile, std::byte* workspace) const;
  void finish_measuring() const;
  /// What measuring raises for one output, or null. Until `finish_measuring`, the caller may raise it further.
  [[nodiscard]] float* amaxes(std::size_t output) const { return amaxes_[output].out; }

  /// The same passes over all of `x`, in parallel.
  void measure_all(const Matrix& x) const;
  void cast_all(const Matrix& x) const;

 private:
  using Requests = std::array<WideAmax, 2>;
  using Targets = std::array<QuantizeTarget, 2>;

  void plan_amax(std::size_t output, TileWidth width);
  std::span<float> reserve_amax(std::size_t output);
  void take_amax(std::size_t output, const CalibratedScale& calibrated);
  [[nodiscard]] WideAmax amax_of(std::size_t output, Index part) const;
  [[nodiscard]] Requests requests_of(Index part) const;
  [[nodiscard]] Targets targets_of(Index part) const;
  [[nodiscard]] Matrix part_of(const Matrix& x, Index part) const;

  const Context& ctx_;
  std::array<const QuantizedTensor*, 2> outputs_{};
  std::size_t count_;
  Index rows_;
  Index cols_;
  Index parts_ = 1;
  TileNeeds needs_;
  std::array<WideAmax, 2> amaxes_;
  std::array<Tensor, 2> amax_storage_;
  std::size_t request_count_ = 0;
  Requests requests_;  // of the first matrix
  Targets targets_;
  MeasureTile* measure_ = measure_tile_kernel();
  QuantizeTile* cast_ = quantize_tile_kernel();
};

}  // namespace nybble::cpu
