// The toolkit's <cooperative_groups.h> and its reduce.h, for the host: grids, blocks and tiles within a warp.
#pragma once

#include "jit/harness/threads.h"

namespace cooperative_groups {

struct thread_block {
  static void sync(NYBBLE_LINE) { nybble::harness::barrier(nybble::harness::State::kAtBlock, false, line); }
  static unsigned thread_rank() { return nybble::harness::running->thread->rank; }
  static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned size() { return num_threads(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  using Count = unsigned long long;
  static void sync(NYBBLE_LINE) { nybble::harness::wait(nybble::harness::State::kAtGrid, line); }
  static Count block_rank() { return (Count{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static Count num_blocks() { return nybble::harness::running->grid.count(); }
  static Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static Count num_threads() { return num_blocks() * thread_block::size(); }
  static Count size() { return num_threads(); }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
};

template <unsigned kSize, class Parent = void>
struct thread_block_tile {
  static_assert(kSize <= warpSize, "on the host a tile is at most a warp");
  unsigned parent_rank;
  unsigned parent_size;

  template <class Other>
  operator thread_block_tile<kSize, Other>() const {
    return {parent_rank, parent_size};
  }

  static unsigned first_lane() { return nybble::harness::lane() / kSize * kSize; }
  static unsigned mask() { return (~0U >> (warpSize - kSize)) << first_lane(); }
  static unsigned thread_rank() { return nybble::harness::lane() % kSize; }
  static constexpr unsigned num_threads() { return kSize; }
  static constexpr unsigned size() { return kSize; }
  unsigned meta_group_rank() const { return parent_rank / kSize; }
  unsigned meta_group_size() const { return (parent_size + kSize - 1) / kSize; }

  static void sync(NYBBLE_LINE) { __syncwarp(mask(), line); }
  static int any(int vote, NYBBLE_LINE) { return __any_sync(mask(), vote, line); }
  static int all(int vote, NYBBLE_LINE) { return __all_sync(mask(), vote, line); }
  static unsigned ballot(int vote, NYBBLE_LINE) { return __ballot_sync(mask(), vote, line) >> first_lane(); }
  static auto shfl(auto value, int source, NYBBLE_LINE) { return __shfl_sync(mask(), value, source, kSize, line); }
  static auto shfl_up(auto value, int by, NYBBLE_LINE) { return __shfl_up_sync(mask(), value, by, kSize, line); }
  static auto shfl_down(auto value, int by, NYBBLE_LINE) { return __shfl_down_sync(mask(), value, by, kSize, line); }
  static auto shfl_xor(auto value, int bits, NYBBLE_LINE) { return __shfl_xor_sync(mask(), value, bits, kSize, line); }
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
void sync(const auto& group, NYBBLE_LINE) { group.sync(line); }

template <unsigned kSize, class Parent>
thread_block_tile<kSize, Parent> tiled_partition(const Parent& parent) {
  return {parent.thread_rank(), parent.size()};
}

template <class Tile, class T, class Combine>
T reduce(const Tile& tile, T value, Combine combine, NYBBLE_LINE) {
  for (int span = Tile::size() / 2; span > 0; span /= 2) {
    value = combine(value, tile.shfl_xor(value, span, line));
  }
  return value;
}

#define NYBBLE_COMBINER(name, ...)                       \
  template <class T>                                     \
  struct name {                                          \
    T operator()(T a, T b) const { return __VA_ARGS__; } \
  };
NYBBLE_COMBINER(plus, a + b)
NYBBLE_COMBINER(less, b < a ? b : a)
NYBBLE_COMBINER(greater, a < b ? b : a)
NYBBLE_COMBINER(bit_and, a& b)
NYBBLE_COMBINER(bit_or, a | b)
NYBBLE_COMBINER(bit_xor, a ^ b)
#undef NYBBLE_COMBINER

}  // namespace cooperative_groups
