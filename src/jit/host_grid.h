// Runs a GPU kernel that was compiled for the host. One thread runs at a time, in an order that the launch fixes.
#pragma once

#include "jit/harness/block.h"
#include "nybble/error.h"

namespace nybble::jit {

struct HostGrid {
  static constexpr unsigned kMaxSharedBytes = 227 << 10;  ///< an H100's

  harness::Entry* entry;
  const void* const* arguments;
  harness::Extent blocks;
  harness::Extent block;
  unsigned shared_bytes = 0;
  bool cooperative = false;  ///< all blocks are resident at once
  int warp = 32;
  bool backwards = false;  ///< the order of the first block's threads. It alternates from block to block
};

/// Each resident block takes a thread of the operating system, and each of its threads a stack.
constexpr long long max_resident_blocks(long long threads) { return threads < 64 ? 256 : 16384 / threads; }

/// Throws DeviceError for a deadlock, a failed assertion or a write past the shared memory, and ValueError for a grid
/// sync in a launch that is not cooperative.
NYBBLE_API void run_on_host(const HostGrid& grid);

}  // namespace nybble::jit
