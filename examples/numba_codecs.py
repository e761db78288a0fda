"""A numba-cuda kernel that calls nybble's FP4 codec. Without a GPU, it is compiled and linked but not run."""

import numpy as np
from numba import cuda, types

from nybble import jit

CODECS = r"""
// numba-cuda's convention: the result goes through the first parameter, and 0 means success.
extern "C" __device__ int encode_e2m1(unsigned char* code, float x) {
  *code = nybble::E2M1(x).bits;
  return 0;
}
extern "C" __device__ int decode_e2m1(float* x, unsigned char code) {
  *x = nybble::E2M1::from_bits(code);
  return 0;
}
"""

codecs = jit.compile(CODECS, arch="sm_80", relocatable=True).ptx
encode = cuda.declare_device("encode_e2m1", "uint8(float32)")
decode = cuda.declare_device("decode_e2m1", "float32(uint8)")


def round_to_fp4(x):  # noqa: ANN001, ANN201
    i = cuda.grid(1)
    if i < x.size:
        x[i] = decode(encode(x[i]))


if cuda.is_available():
    values = cuda.to_device(np.linspace(-7, 7, 15, dtype=np.float32))
    cuda.jit(link=[cuda.PTXSource(codecs.encode())])(round_to_fp4)[1, 32](values)
    print(values.copy_to_host())
else:
    kernel, _ = cuda.compile_ptx(round_to_fp4, types.void(types.float32[::1]), cc=(8, 0))
    cubin = jit.compile("", link=[kernel, codecs], arch="sm_80").cubin
    assert b"round_to_fp4" in cubin
    print(f"numba-cuda's kernel and nybble's codecs link into a cubin of {len(cubin)} bytes")
