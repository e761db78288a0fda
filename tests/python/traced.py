"""Traced functions that several test files share, since each takes a compiler's run."""

import functools

import torch
import torch.nn.functional as F

import nybble
from nybble import jit

AS_IN_PYTORCH = "abs sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p sin cos tanh sigmoid erf floor ceil trunc relu"
UNARY = {name: (getattr(jit, name), getattr(torch, name)) for name in AS_IN_PYTORCH.split()} | {
    "rint": (jit.rint, torch.round),
    "silu": (jit.silu, F.silu),
    "gelu": (jit.gelu, F.gelu),
}

BINARY = {
    "arithmetic": (lambda x, y: (1 - x) * y / (2 + y * y) - -x,) * 2,
    "whole powers": (lambda x, y: x**3 + y**-2 + (x > y) * y,) * 2,
    "pow": (lambda x, y: x**y,) * 2,
    "minimum": (jit.minimum, torch.minimum),
    "maximum": (jit.maximum, torch.maximum),
    "clamp": (lambda x, y: jit.clamp(x, -1.5, 2.5) * y, lambda x, y: x.clamp(-1.5, 2.5) * y),
    "copysign": (jit.copysign, torch.copysign),
    "fma": (lambda x, y: jit.fma(x, y, x), lambda x, y: x * y + x),
    "detach": (lambda x, y: x * jit.detach(x + y), lambda x, y: x * (x + y).detach()),
    "where": (
        lambda x, y: jit.where(((x >= 1) | (x == y)) & ~(y <= -1) ^ (x != 0), x, 2 * y),
        lambda x, y: torch.where(((x >= 1) | (x == y)) & ~(y <= -1) ^ (x != 0), x, 2 * y),
    ),
}
FORMATS = ("bfloat16", "float16", *nybble.FORMATS)


def one_of(operations):
    """A function whose last argument picks an operation, so that they all compile at once."""

    def choose(x, y, which):
        # The others get constants, or else their infinite slopes would turn the gradient into NaN.
        results = [f(jit.where(which == i, x, 1), jit.where(which == i, y, 1)) for i, f in enumerate(operations)]
        return functools.reduce(lambda rest, i: jit.where(which == i, results[i], rest), range(len(results)), 0)

    return jit.function(choose)


NAMES = [*UNARY, *BINARY]
every_operation = one_of([lambda x, y, f=f: f(x) for f, _ in UNARY.values()] + [f for f, _ in BINARY.values()])
every_rounding = one_of([lambda x, y, name=name: jit.round_to(x, name) for name in FORMATS])


def reference(name, x, y):
    return UNARY[name][1](x) if name in UNARY else BINARY[name][1](x, y)


def every_bfloat16():
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()


@jit.function
def gated(x, gate):
    return x * jit.where(gate > 0, gate * gate, 0.25 * gate)


def plain_gated(x, gate):
    """The same float32 operations, and so the same bits."""
    x, gate = x.float(), gate.float()
    return x * torch.where(gate > 0, gate * gate, 0.25 * gate)


@jit.function
def mish(x):
    return x * jit.tanh(jit.log1p(jit.exp(jit.minimum(x, 20))))
