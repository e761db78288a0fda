"""The placeholders that a function runs on, which record each operation."""

from __future__ import annotations

import contextlib
import contextvars
import numbers
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, TypeAlias

from nybble.errors import ArgumentTypeError

Line: TypeAlias = tuple[str, int]
Operand: TypeAlias = "Value | float"

CONDITIONS = frozenset(("<", "<=", "==", "!=", "&", "|", "^", "!"))
_LARGEST_UNROLLED_POWER = 16
_PACKAGE = os.path.dirname(__file__) + os.sep
_forced_line: contextvars.ContextVar[Line | None] = contextvars.ContextVar("line", default=None)


@contextlib.contextmanager
def at_line(line: Line) -> Iterator[None]:
    """Operations inside belong to `line`, whoever calls."""
    token = _forced_line.set(line)
    try:
        yield
    finally:
        _forced_line.reset(token)


def _users_line() -> Line:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class _NoSuchMethodError(ArgumentTypeError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class Value:
    """One float32 element, or a condition on it, inside a `jit.function`.

    It has `+ - * / **`, `abs` and comparisons. Conditions combine with `& | ^ ~`, and count as 0 or 1 in arithmetic.
    """

    __slots__ = ("detail", "line", "op", "operands")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the methods here
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, op: str, *operands: Value, detail: Any = None) -> None:
        self.op = op
        self.operands = operands
        self.detail = detail  # a constant's number, an input's position, or a format
        self.line = _forced_line.get() or _users_line()

    def __add__(self, other: Operand) -> Value:
        return record("+", self, other)

    def __radd__(self, other: Operand) -> Value:
        return record("+", other, self)

    def __sub__(self, other: Operand) -> Value:
        return record("-", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return record("-", other, self)

    def __mul__(self, other: Operand) -> Value:
        return record("*", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return record("*", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return record("/", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return record("/", other, self)

    def __pow__(self, exponent: Operand) -> Value:
        if (
            isinstance(exponent, numbers.Real)
            and 1 <= abs(n := float(exponent)) <= _LARGEST_UNROLLED_POWER
            and n % 1 == 0
        ):
            return _whole_power(number(self), int(n)) if n > 0 else 1 / _whole_power(number(self), int(-n))
        if isinstance(exponent, numbers.Real) and float(exponent) == 0.5:
            return record("sqrt", self)
        return record("pow", self, exponent)

    def __rpow__(self, base: float) -> Value:
        return record("pow", base, self)

    def __neg__(self) -> Value:
        return record("negate", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return record("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return record("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return record("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return record("<", other, self)

    def __ge__(self, other: Operand) -> Value:
        return record("<=", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return record("==", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return record("!=", self, other)

    def __and__(self, other: Value | bool) -> Value:
        return Value("&", condition("&", self), condition("&", other))

    def __or__(self, other: Value | bool) -> Value:
        return Value("|", condition("|", self), condition("|", other))

    def __xor__(self, other: Value | bool) -> Value:
        return Value("^", condition("^", self), condition("^", other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return Value("!", condition("~", self))

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a traced value has no truth value: use jit.where for `if`, & | ~ for `and`, `or` and `not`, "
            "and jit.minimum or jit.maximum for `min` and `max`"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentTypeError("a traced value is no Python number: use the functions of nybble.jit, such as jit.exp")

    def __mod__(self, _: Operand) -> NoReturn:
        raise ArgumentTypeError("a traced value has neither // nor %: use jit.floor(a / b)")

    __rmod__ = __floordiv__ = __rfloordiv__ = __mod__

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchMethodError(f"a traced value has no {name!r}: use the functions of nybble.jit, as in jit.tanh(x)")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"PyTorch's {function.__name__} got a traced value: use the functions of nybble.jit, "
            "and pass tensors as arguments"
        )


def number(x: object) -> Value:
    """`x` as a float32."""
    if isinstance(x, Value):
        return Value("where", x, number(1), number(0)) if x.op in CONDITIONS else x
    if not isinstance(x, numbers.Real):
        raise ArgumentTypeError(
            f"an operand is a {type(x).__name__}, expected a number or a value inside a jit.function; "
            "tensors come in as that function's arguments"
        )
    return Value("constant", detail=float(x))


def condition(user: str, x: object) -> Value:
    if isinstance(x, bool):
        return number(x) != 0
    if not isinstance(x, Value) or x.op not in CONDITIONS:
        given = "traced number" if isinstance(x, Value) else type(x).__name__
        raise ArgumentTypeError(f"{user} got a {given}, expected a condition such as x > 0")
    return x


def record(op: str, *operands: object) -> Value:
    """An operation on numbers."""
    return Value(op, *map(number, operands))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
