"""What a traced function can call. Each gives the same bits on every device, and keeps a NaN."""

from __future__ import annotations

from collections.abc import Callable

from nybble.errors import ArgumentError
from nybble.jit.tracing.value import Operand, Value, condition, number, record
from nybble.schemes import FORMATS

WIDE_FORMATS = ("bfloat16", "float16")


def _unary(name: str, doc: str) -> Callable[[Operand], Value]:
    def operation(x: Operand) -> Value:
        return record(name, x)

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = doc
    return operation


abs = _unary("abs", "The magnitude.")
sqrt = _unary("sqrt", "The square root, correctly rounded.")
exp = _unary("exp", "`e ** x`.")
exp2 = _unary("exp2", "`2 ** x`, which is exact for a whole number.")
expm1 = _unary("expm1", "`exp(x) - 1`, without cancellation near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2, which is exact for a power of two.")
log1p = _unary("log1p", "`log(1 + x)`, without cancellation near 0.")
sin = _unary("sin", "The sine, to within 2^-23 for angles up to 2^24. It is NaN from 2^40 on.")
cos = _unary("cos", "The cosine, over the range of `sin`.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "The error function.")
floor = _unary("floor", "Rounds down to a whole number. Its gradient is 0.")
ceil = _unary("ceil", "Rounds up to a whole number. Its gradient is 0.")
trunc = _unary("trunc", "Rounds toward zero to a whole number. Its gradient is 0.")
rint = _unary("rint", "Rounds to the nearest whole number, with ties to even. Its gradient is 0.")
detach = _unary("detach", "`x` itself, with a gradient of 0. `x + detach(rint(x) - x)` rounds straight through.")


def where(test: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """One of two values for each element. Both are computed, and the gradient goes to the chosen one."""
    return Value("where", condition("where", test), number(if_true), number(if_false))


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is. A tie shares the gradient equally."""
    return record("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or NaN if either is. A tie shares the gradient equally."""
    return record("maximum", a, b)


def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """`x`, kept within the bounds that are given. At a bound, the gradient goes to `x`."""
    raised = number(x) if low is None else record("at_least", x, low)
    return raised if high is None else record("at_most", raised, high)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once. No other product is fused with a sum."""
    return record("fma", a, b, c)


def copysign(x: Operand, sign: Operand) -> Value:
    """The magnitude of `x` with the sign bit of `sign`."""
    return record("copysign", x, sign)


def reciprocal(x: Operand) -> Value:
    """`1 / x`."""
    return 1 / number(x)


def rsqrt(x: Operand) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def relu(x: Operand) -> Value:
    """`maximum(x, 0)`, with a gradient of 0 at 0."""
    return where(number(x) <= 0, 0, x)


def silu(x: Operand) -> Value:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def gelu(x: Operand) -> Value:
    """`x` times the normal distribution function at `x`."""
    return x * record("normal_cdf", x)


def round_to(x: Operand, format: object) -> Value:
    """The nearest value of a narrower type, with ties to even. The gradient passes straight through.

    Args:
        format: bfloat16 or float16, as a name or a dtype, which overflow to Inf. Or one of `nybble.FORMATS`, which
            gives `decode(encode(x))` with no scale: it saturates, and "e8m0" rounds up. An Inf or a NaN that the
            format lacks becomes NaN.
    """
    name = str(getattr(format, "__name__", format)).removeprefix("torch.").lower()
    if name not in WIDE_FORMATS + FORMATS:
        raise ArgumentError(f"format is {format!r}, expected one of: {', '.join(WIDE_FORMATS + FORMATS)}")
    return Value("round_to", number(x), detail=name)
