// Fusion on the CPU: a kernel computes a tile, and it is stored, summed and quantized while it is still in cache.
#pragma once

#include "core/destination.h"
#include "cpu/quantize/job.h"

namespace nybble::cpu {

/// Computes any tile of a matrix. Many threads call it at once, and nothing may throw.
class Producer {
 public:
  struct Traits {
    double cycles_per_element = 0;
    Index least_rows = 1;  ///< a power of two; it is slower on a tile with fewer
    /// Whether it computes column `c` together with `c + cols / 2`. Regions then lie in the left half.
    bool twin_halves = false;
    /// Whether `start_rows` must come first.
    bool reads_whole_rows = false;
    /// Whether computing a tile again costs less than writing it to memory and reading it back.
    bool cheap = false;
  };

  /// Where a tile goes, from element (0, 0) on.
  struct Tiles {
    Matrix left;
    Matrix right;  ///< with `twin_halves`
  };

  explicit Producer(const Traits& traits) : traits_(traits) {}
  Producer(const Producer&) = delete;
  Producer& operator=(const Producer&) = delete;
  virtual ~Producer() = default;

  /// Called once for each row, before any tile of it is filled.
  virtual void start_rows(Index /*first*/, Index /*count*/) const {}
  /// `next` is the tile that this thread will probably take next.
  virtual void fill(Region region, const Tiles& out, Region next) const = 0;
  /// What the quantizer should prefetch while it casts `region`.
  [[nodiscard]] virtual Lookahead lookahead(Region /*region*/) const { return {}; }

  [[nodiscard]] const Traits& traits() const { return traits_; }

 private:
  Traits traits_;
};

/// Fills every output of `destination`, which is not empty.
void produce(const Context& ctx, const Producer& producer, const Destination& destination);

/// Fills its quantized copies and its row sum from values in memory, each tile of which it reads once for all of them.
void consume(const Context& ctx, const Matrix& values, const Destination& destination);

}  // namespace nybble::cpu
