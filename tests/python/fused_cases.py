"""Plain PyTorch models of the fused operations, and the cases that their tests share."""

import functools

import torch
import torch.nn.functional as F
from support import assert_same_quantized

import nybble
from nybble import fused

FUNCTIONS = {
    "identity": lambda x: x * 1,
    "relu": F.relu,
    "gelu": lambda x: x * torch.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
}
CLAMP = fused.GateClamp(limit=1.5, alpha=1.25, linear_offset=0.5)


def activation_model(x, name, gated=False, clamp=None):
    if not gated:
        return FUNCTIONS[name](x)
    a, b = x.chunk(2, -1)
    if clamp is None:
        return FUNCTIONS[name](a) * b
    # Not `torch.clamp`, whose gradient at the limit itself depends on its version.
    a, b = a.where(a <= clamp.limit, clamp.limit), b.where(b.abs() <= clamp.limit, clamp.limit * b.sign())
    return a * torch.sigmoid(clamp.alpha * a) * (b + clamp.linear_offset)


def norm_model(x, weight=None, bias=None, kind="layer", eps=1e-5, zero_centered_gamma=False):
    x = x - x.mean(-1, keepdim=True) if kind == "layer" else x
    y = x / (x.square().sum(-1, keepdim=True) / (1 if kind == "l2" else x.shape[-1]) + eps).sqrt()
    y = y if weight is None else y * (weight + zero_centered_gamma)
    return y if bias is None else y + bias


def in_float64(model, grad, *inputs):
    """The model's result, and the gradient of each input."""
    inputs = [None if x is None else x.detach().double().requires_grad_() for x in inputs]
    y = model(*inputs)
    y.backward(grad.double())
    return y.detach(), *(None if x is None else x.grad for x in inputs)


def assert_rounded(actual, exact, dtype, noise=4e-6):
    """`actual` is `exact`, but for float32 arithmetic on terms of size 1 and one rounding to `dtype`."""
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2 + noise, atol=noise)


def operations(rows, cols, dtype):
    """Each kind of producer, as a function of its request. All give `rows` by `cols`, and `cols` is even."""
    x, grad = (torch.randn(rows, cols) * torch.randn(rows, 1).exp() for _ in range(2))
    x, grad, wide, weight, bias = (t.to(dtype) for t in (x, grad, torch.randn(rows, 2 * cols), *torch.randn(2, cols)))
    return {
        "layer norm": (lambda x, w, b, request: fused.norm(x, w, b, request)[0], x, weight, bias),
        "rms norm": (lambda x, w, request: fused.norm(x, w, None, request, kind="rms")[0], x, weight),
        "gelu": (lambda x, request: fused.activation(x, "gelu_tanh", request), x),
        "swiglu": (lambda x, request: fused.activation(x, "silu", request, gated=True), wide),
        "gelu backward": (lambda g, x, request: fused.activation_backward(g, x, "gelu_tanh", request), grad, x),
        "swiglu backward": (
            lambda g, x, request: fused.activation_backward(g, x, "silu", request, gated=True),
            grad[:, : cols // 2],
            x,
        ),
        "quantize": (fused.quantize, x),
    }


def assert_outputs_of(outputs, plain, request):
    """The outputs are what the plain quantizer and a sum make of `plain`."""
    for axis, scheme, actual in (
        ("row", request.rowwise, outputs.rowwise),
        ("column", request.columnwise, outputs.columnwise),
    ):
        assert (scheme is None) == (actual is None)
        if scheme is not None:
            assert_same_quantized(actual, nybble.quantize(plain, scheme, axis=axis, seed=request.seed))
    if request.row_sum is not None:
        allowed = 2.0**-18 * plain.double().abs().sum(0)
        assert ((outputs.row_sum - plain.double().sum(0)).abs() <= allowed).all()
