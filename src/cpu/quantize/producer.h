// Fusion on the CPU: a kernel computes a tile, and it is stored, summed and quantized while it is still in cache.
#pragma once

#include "core/destination.h"
#include "cpu/quantize/job.h"

namespace nybble::cpu {

/// Computes any tile of a matrix. Many threads call it at once, and nothing may throw.
class Producer {
 public:
  struct Traits {
    Matrix source;  ///< what it mostly reads, with the same rows
    double cycles_per_element = 0;
    /// Whether it computes column `c` together with `c + cols / 2`. Regions then lie in the left half.
    bool twin_halves = false;
    /// Whether `start_rows` must come first.
    bool reads_whole_rows = false;
    /// Whether computing a tile again costs less than writing it to memory and reading it back.
    bool cheap = false;
    /// Whether the values are `source` itself.
    bool copies_source = false;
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

  [[nodiscard]] const Traits& traits() const { return traits_; }

 private:
  Traits traits_;
};

/// Fills every output of `destination`, which is not empty.
void produce(const Context& ctx, const Producer& producer, const Destination& destination);

}  // namespace nybble::cpu
