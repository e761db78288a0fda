// Memory that is fetched a few cache lines at a time while the multiplier is busy. A burst of prefetches would stall
// it.
#pragma once

#include <array>
#include <bit>

#include "core/matrix.h"

namespace nybble::cpu {

/// Walks the four quarters of a run of rows side by side, so that one step's bookkeeping serves four lines.
class Ahead {
 public:
  static constexpr Index kLinesPerStep = 4;

  Ahead() = default;
  Ahead(const void* first, Index rows, Index row_bytes, Index stride)
      : next_(std::bit_cast<Index>(first) & -64), row_start_(std::bit_cast<Index>(first)) {
    if (row_bytes == stride) {
      quarter_ = row_bytes_ = stride_ = ceil_div(rows * stride, kLinesPerStep);
    } else {
      row_bytes_ = row_bytes;
      stride_ = stride;
      quarter_ = ceil_div(rows, kLinesPerStep) * stride;
    }
    end_ = stride > 0 ? row_start_ + quarter_ - stride_ + row_bytes_ : 0;
  }
  Ahead(const Matrix& x, Region region)
      : Ahead(x.at(region.row, region.col), region.rows, region.cols * size_of(x.dtype),
              x.col_stride == 1 ? x.row_stride * size_of(x.dtype) : 0) {}
  /// Only its codes.
  Ahead(const QuantizedMatrix& q, Region region)
      : Ahead(q.codes_at(region.row, region.col), region.rows, q.is_packed() ? region.cols / 2 : region.cols,
              q.row_bytes) {}

  [[nodiscard]] bool is_done() const { return next_ >= end_; }

  /// Has no branch, which would be mispredicted at the end of each row.
  __attribute__((always_inline)) void step() {
    for (Index i = 0; i < kLinesPerStep; ++i) {
      __builtin_prefetch(std::bit_cast<const void*>(next_ + i * quarter_), 0, 2);
    }
    const Index in_row = (next_ + 64 - row_start_ - row_bytes_) >> 63;
    row_start_ += stride_ & ~in_row;
    next_ = ((next_ + 64) & in_row) | (row_start_ & -64 & ~in_row);
  }

 private:
  Index next_ = 0;  // addresses, which may go past the tensor
  Index row_start_ = 0;
  Index end_ = 0;
  Index row_bytes_ = 0;
  Index stride_ = 0;
  Index quarter_ = 0;
};

/// Several, the most urgent first.
class AheadQueue {
 public:
  void push(const Ahead& ahead) { entries_[count_++] = ahead; }

  /// One that is done, if all are.
  Ahead& front() {
    while (first_ < count_ && entries_[first_].is_done()) {
      ++first_;
    }
    return entries_[first_];
  }

 private:
  std::array<Ahead, 5> entries_;
  int first_ = 0;
  int count_ = 0;
};

}  // namespace nybble::cpu
