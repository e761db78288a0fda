"""A new scale rule for MXFP4: try the usual scale and the one below it, and keep the one with the smaller error."""

import torch

import nybble
from nybble import jit

SOURCE = r"""
using namespace nybble;

__global__ void quantize(QuantizedView q, View<const float> x) {
  const i64 row = blockIdx.x;
  for (i64 column = 32 * threadIdx.x; column < x.columns(); column += 32 * blockDim.x) {
    float values[32];
    x.load_block(row, column, values);
    const float amax = block_amax(values);
    const E8M0 usual = amax / 6;  // rounds up, so that nothing clips
    const BlockScale wide = block_scale(usual, amax);
    const BlockScale tight = block_scale(E8M0(usual / 2), amax);
    const bool clips = block_error<E2M1>(values, tight) < block_error<E2M1>(values, wide);
    q.store_block(row, column, values, clips ? tight : wide);
  }
}
"""

x = torch.randn(256, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
q = nybble.quantize(x, "mxfp4")
usual = (q.dequantize() - x).norm() / x.norm()

jit.compile(SOURCE)["quantize"].launch(len(x), 32, q, x)  # q stays an ordinary MXFP4 tensor, for any product

searched = (q.dequantize() - x).norm() / x.norm()
print(f"relative error: {usual:.4f} with the usual rule, {searched:.4f} with this one")
assert searched < usual
