"""The general matrix product."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

from nybble import _core, schemes
from nybble._arguments import Array, check_integer, check_type, dtype_name, integers_of, like_array, seed_for
from nybble.errors import ArgumentError
from nybble.jit.tracing import Function
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor


def matmul(
    a: Array | QuantizedTensor,
    b: Array | QuantizedTensor,
    *,
    alpha: float | Array = 1,
    c: Array | None = None,
    beta: float | None = None,
    bias: Array | None = None,
    activation: str | Function | None = None,
    precision: str | None = None,
    out: Array | None = None,
    out_dtype: object = None,
    out_scheme: str | Scheme | None = None,
    out_multiplier: float | Array | None = None,
    seed: int | None = None,
    aux: Array | None = None,
    backward: bool = False,
    amax: Array | None = None,
    bias_grad: Array | None = None,
    group_sizes: Sequence[int] | Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    solution: str | None = None,
    narrow_cores: str = "auto",
) -> Any:
    """`activation(z)` with `z = alpha * (a @ b) + beta * c + bias`, computed in float32 and rounded once.

    `a` is [..., M, K] and `b` is [..., K, N], each plain or quantized, with any strides. Leading dimensions broadcast
    and vectors count as in `numpy.matmul`. It records no gradients.

    Args:
        alpha: A number, or a tensor of one value or of N.
        c: Broadcasts to the result, and may be `out`. It needs a `beta`, and is not read if that is 0.
        bias: [N], or one row for each matrix of the batch or each group.
        activation: "relu", "gelu" (the erf form), "gelu_tanh", "silu", "quick_gelu", "squared_relu" or "sigmoid";
            or a `jit.function` of one argument.
        precision: How float32 operands are multiplied: "fp32" (the default), "tf32", "bf16", "bf16x3", "tf32x3" or
            "bf16x6". Under the last three an Inf may give a NaN.
        out: Receives the result, and is returned.
        out_dtype: By default that of `out`, or else of `a` or of its source.
        out_scheme: Returns a `QuantizedTensor`, made by rows from the float32 result.
        out_multiplier: For a scheme with one scale: multiplies the result before the cast, whatever its amax.
        seed: Of a stochastic `out_scheme`.
        aux: Receives `z`.
        backward: Reads `aux` instead, and gives `z * activation'(aux)`.
        amax: One float32, which receives the result's largest magnitude before rounding or `out_multiplier`.
        bias_grad: Receives the result summed over rows, before rounding. Contiguous, in a shape that `bias` can have.
        group_sizes: Cuts the rows of a matrix `a` into runs, of which run g is multiplied by `b[g]`. Sizes in a GPU's
            tensor are first brought to the host.
        transpose_a: Exchanges the last two dimensions. Unlike a quantized tensor's `T`, this copies nothing.
        transpose_b: The same for `b`.
        solution: Forces a kernel; see `nybble.tuning.explain`.
        narrow_cores: As in `linear`.
    """
    given = arguments(locals())
    result = _core.matmul(given)
    if len(given) > 2:
        _note_writes(out, None if backward else aux, amax, bias_grad)
    return result if out_scheme is None else QuantizedTensor(schemes.scheme(out_scheme), *result)


DEFAULTS: dict[str, Any] = matmul.__kwdefaults__ or {}
_TYPES = dict.fromkeys(("activation", "precision", "solution", "narrow_cores"), str) | dict.fromkeys(
    ("backward", "transpose_a", "transpose_b"), bool
)


def arguments(values: dict[str, Any]) -> dict[str, Any]:
    """Those of `matmul` that lack their defaults, in the form that C++ takes. It checks the tensors."""
    given = {name: value for name, value in values.items() if value is not DEFAULTS.get(name, DEFAULTS)}
    for name in "ab":
        if isinstance(given[name], QuantizedTensor):
            given[f"{name}_is_quantized"] = True
    if len(given) == 2:
        return given
    if isinstance(given.get("activation"), Function):
        given["activation"] = given["activation"].key
    for name in given.keys() & _TYPES:
        check_type(name, given[name], _TYPES[name])
    if getattr(given.get("alpha"), "__dlpack__", None):
        given["alphas"] = given.pop("alpha")
    for name in given.keys() & {"alpha", "beta"}:
        check_type(name, given[name], numbers.Real)
        given[name] = float(given[name])
    if "out_dtype" in given:
        given["out_dtype"] = dtype_name("out_dtype", given["out_dtype"])
    if "group_sizes" in given:
        given["group_sizes"] = _sizes(given["group_sizes"])
    for name in given.keys() & ({"out", "amax", "bias_grad"} | (set() if "backward" in given else {"aux"})):
        _check_writable(name, given[name])
    _take_output_scheme(given)
    return given


def _sizes(sizes: Any) -> list[int]:
    values = integers_of("group_sizes", sizes)
    check_integer("a size in group_sizes", max(values, key=abs, default=0), bits=64)
    return values


def _take_output_scheme(given: dict[str, Any]) -> None:
    if "out_scheme" not in given:
        for name in given.keys() & {"out_multiplier", "seed"}:
            raise ArgumentError(f"matmul: {name} needs an out_scheme")
        return
    scheme = schemes.scheme(given["out_scheme"])
    like = given["a"].data if "a_is_quantized" in given else given["a"]
    given["out_scheme"] = scheme.native
    given["seed"] = seed_for(like, given.get("seed"), scheme.rounding == "stochastic")
    if "out_multiplier" in given:
        multiplier = given["out_multiplier"]
        if isinstance(multiplier, numbers.Real) and not 2.0**-126 <= float(multiplier) <= 2.0**126:
            raise ArgumentError(
                f"matmul: out_multiplier is {multiplier}, expected a positive number from 2**-126 to 2**126"
            )
        given["out_multiplier"] = like_array(multiplier, like)


def _check_writable(name: str, x: Any) -> None:
    if hasattr(x, "flags") and not x.flags.writeable:
        raise ArgumentError(f"matmul: {name} is read-only")
    if hasattr(x, "is_neg") and (x.is_neg() or (x.requires_grad and sys.modules["torch"].is_grad_enabled())):
        raise ArgumentError(f"matmul: {name} {'is a negated view' if x.is_neg() else 'requires a gradient'}")


def _note_writes(*outputs: Any) -> None:
    """So that autograd notices, if it had saved one of them."""
    for x in outputs:
        if hasattr(x, "is_neg"):
            sys.modules["torch"].autograd.graph.increment_version(x)
