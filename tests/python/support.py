"""Comparisons and settings that several test files share."""

import contextlib

import numpy as np
import torch

import nybble

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

NARROW_SUMS = False
"""Set on a real GPU, whose FP8 tensor cores keep about 14 bits of a partial sum."""


def default_device(device):
    """With no GPU there is nothing to choose, and then no PyTorch mode stands between the tests and nybble."""
    return torch.device(device) if torch.cuda.is_available() else contextlib.nullcontext()


def assert_same(actual, expected, what=""):
    """Bit for bit, the sign of zero included, but any NaN matches any NaN."""
    actual, expected = (torch.as_tensor(x).detach().cpu() for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if actual.is_floating_point():
        actual, expected = (torch.where(x.isnan(), torch.nan, x).double().view(torch.int64) for x in (actual, expected))
    np.testing.assert_array_equal(actual.numpy(), expected.numpy(), err_msg=what)


def assert_same_quantized(actual, expected):
    assert_same(actual.data, expected.data, "codes")
    assert_same(actual.scales, expected.scales, "scales")
    assert (actual.stored_global is None) == (expected.stored_global is None)
    if expected.stored_global is not None:
        assert_same(actual.stored_global, expected.stored_global, "global scale")


def assert_product(result, a, w, bias=None, expected=None):
    """`result` is `a @ w.T + bias` to within float32 summation in any order, and its own rounding."""
    a, w = a.double(), w.double()
    bias = w.new_zeros(len(w)) if bias is None else bias.detach()
    expected = a @ w.T + bias.double() if expected is None else expected.double()
    limits = torch.finfo(result.dtype)
    allowed = ((a.shape[-1] + 16) * 2.0**-23 + NARROW_SUMS * 2.0**-9) * (a.abs() @ w.abs().T + bias.abs())
    allowed += limits.eps / 2 * (expected.abs() + allowed) + (a.shape[-1] + 1) * 2.0**-149 + limits.tiny * limits.eps
    assert result.shape == expected.shape
    assert ((result.detach().double() - expected).abs() <= allowed).all()


def codes_of(q):
    """One code for each stored element."""
    if q.scheme.format != "e2m1":
        return q.data
    padded = q.scheme.hadamard and q.axis == "row"
    return torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2)[..., : None if padded else q.shape[-1]]


def values_of(x):
    return x.dequantize() if isinstance(x, nybble.QuantizedTensor) else x


def whole_runs(depth, *kinds):
    """Two transformed operands sum over a ragged run's padding too, which `dequantize` drops."""
    return depth // 16 * 16 if all(getattr(kind, "hadamard", False) for kind in kinds) else depth


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        assert nybble.cpu.threads() == count
        yield
    finally:
        torch.set_num_threads(before)


VARIANTS = {name: nybble.scheme(name) for name in nybble.SCHEMES} | {
    "fp8_e5m2": nybble.scheme("fp8", format="e5m2", rule="pow2"),
    "fp8_e5m2fnuz": nybble.scheme("fp8_row", format="e5m2").on("gfx942"),
    "fp8_b15": nybble.scheme("fp8_block", format="e4m3b15"),
    "fp8_block_f32": nybble.scheme("fp8_block", rule="exact"),
    "fp4_block_f32": nybble.scheme("fp8_block", format="e2m1", rule="exact", block=(1, 256)),
    "fp4_row": nybble.scheme("fp8_row", format="e2m1"),
    "mxfp8_fnuz": nybble.scheme("mxfp8").on("gfx942"),
    "mxfp8_2d": nybble.scheme("mxfp8", block=(32, 32), rule="floor"),
    "mxfp6_e3m2": nybble.scheme("mxfp6", format="e3m2", block=(1, 64), rule="even"),
    "mxfp4_even": nybble.scheme("mxfp4", rule="even"),
    "nvfp4_fnuz": nybble.scheme("nvfp4").on("gfx942"),
    "nvfp4_rows": nybble.scheme("nvfp4", global_scope="row"),
    "nvfp4_rht": nybble.scheme("nvfp4", hadamard=True),
    "nvfp4_46": nybble.scheme("nvfp4", four_over_six="mae"),
    "nvfp4_46_2d": nybble.scheme("nvfp4_2d", four_over_six="mse"),
    "nvfp4_torchao": nybble.scheme("nvfp4", rule="nvfp4_torchao"),
}
VARIANTS |= {
    format: nybble.scheme("mxfp8", format=format)
    for format in nybble.FORMATS
    if format not in {"e8m0", *(scheme.format for scheme in VARIANTS.values())}
}
"""The named schemes, and enough others to reach every field and every format."""
