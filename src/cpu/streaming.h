#pragma once

#include "core/matrix.h"

namespace nybble::cpu {

inline constexpr Index kCacheLine = 64;

/// Whether a contiguous result is large enough that reading its memory into the cache, only to evict it, is a loss.
inline bool outgrows_cache(const Matrix& out) { return out.rows * out.cols * size_of(out.dtype) >= Index{24} << 20; }

/// Whether, besides, each of its rows is whole cache lines.
inline bool streams_by_rows(const Matrix& out) {
  return outgrows_cache(out) && out.cols * size_of(out.dtype) % kCacheLine == 0;
}

}  // namespace nybble::cpu
