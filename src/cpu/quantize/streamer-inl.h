// Writing codes that are too many to stay in cache.
#if defined(NYBBLE_STREAMER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_STREAMER_INL_H
#undef NYBBLE_STREAMER_INL_H
#else
#define NYBBLE_STREAMER_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Moves bytes from a buffer that is being filled to memory, without first reading that memory into the cache. It
/// follows a little behind, a line at a time, so that writing overlaps the work on later bytes.
class Streamer {
 public:
  HWY_INLINE void start(const u8* from, u8* to) {
    start_ = from;
    next_ = from + -std::bit_cast<std::uintptr_t>(to) % kLine;
    to_ = to;
  }

  HWY_INLINE void follow(const u8* filled) {
    if (filled - next_ >= 8 * kLine) {
      move_line();
    }
  }

  HWY_INLINE void finish(const u8* end) {
    const Index head = std::min((next_ - start_) % kLine, end - start_);
    while (end - next_ >= kLine) {
      move_line();
    }
    move_part(start_, head);
    move_part(next_, end - next_);
  }

 private:
  static constexpr Index kLine = 64;

  HWY_INLINE void move_line() {
    for (Index i = 0; i < kLine; i += kChunk, next_ += kChunk) {
      hn::Stream(hn::LoadU(kU8, next_), kU8, to_ + (next_ - start_));
    }
  }

  // Not a masked store: even its unwritten lanes are slow where they touch a streamed line.
  HWY_INLINE void move_part(const u8* from, Index count) const {
    if (count > 0) {
      std::memcpy(to_ + (from - start_), from, count);
    }
  }

  const u8* start_ = nullptr;
  const u8* next_ = nullptr;
  u8* to_ = nullptr;
};

/// A line that is only partly in `region` takes an ordinary store, as do scales. While one of those waits for memory,
/// so does every streaming store behind it.
inline void prefetch_unstreamed(const QuantizedMatrix& q, Region region) {
  const Index scale_bytes = q.scheme.scale_format ? 1 : 4;
  const Index end = region.col + region.cols;
  const bool whole_rows = region.cols == q.cols;
  for (Index row = region.row; row < region.row + region.rows; row += whole_rows ? region.rows : 1) {
    const Index last = whole_rows ? row + region.rows - 1 : row;
    for (const u8* edge : {q.codes_at(row, region.col), q.codes_at(last, end)}) {
      if (std::bit_cast<std::uintptr_t>(edge) % 64 != 0) {
        __builtin_prefetch(edge, 1);
      }
    }
    const bool new_scales = row == region.row || row >> q.row_shift != (row - 1) >> q.row_shift;
    for (Index at = q.scale_index(row, region.col) * scale_bytes;
         new_scales && at < q.scale_index(last, end - 1) * scale_bytes + 64; at += 64) {
      __builtin_prefetch(q.scales + at, 1);
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
