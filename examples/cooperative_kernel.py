"""Per-tensor FP8 in one launch: every block adds to the amax, the grid syncs, and every block casts."""

import torch

import nybble
from nybble import jit

SOURCE = r"""
#include <cooperative_groups.h>
using namespace nybble;

__global__ void quantize(E4M3* codes, float* scale, unsigned* amax_bits, const bf16* x, i64 count) {
  const auto grid = cooperative_groups::this_grid();
  unsigned largest = 0;  // as integers, magnitudes keep their order and a NaN wins
  for (i64 i = grid.thread_rank(); i < count; i += grid.num_threads()) {
    largest = max(largest, numerics::magnitude_bits(x[i]));
  }
  largest = __reduce_max_sync(~0U, largest);
  if (threadIdx.x % warpSize == 0) atomicMax(amax_bits, largest);

  grid.sync();

  const numerics::Float32Rule rule{spec_of<E4M3>().max, 0, numerics::kFloat32Max, false};
  const BlockScale chosen = rule(numerics::from_bits(*amax_bits));
  for (i64 i = grid.thread_rank(); i < count; i += grid.num_threads()) {
    codes[i] = encode_scaled<E4M3>(x[i], chosen);
  }
  if (grid.thread_rank() == 0) *scale = numerics::from_bits(chosen.stored);
}
"""

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(300, 500, device=device).bfloat16()
codes = torch.empty_like(x, dtype=torch.uint8)
scale = torch.empty(1, 1, device=device)
amax_bits = torch.zeros(1, dtype=torch.uint32, device=device)

kernel = jit.compile(SOURCE)["quantize"]
blocks = kernel.max_cooperative_blocks(256, device=device)
kernel.launch(blocks, 256, codes, scale, amax_bits, x, x.numel(), cooperative=True)

expected = nybble.quantize(x, "fp8")
assert torch.equal(codes, expected.data)
assert torch.equal(scale, expected.scales)
print(f"{blocks} blocks gave the codes and the scale of nybble.quantize")
