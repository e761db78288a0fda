"""`jit.function`."""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
from collections.abc import Callable
from typing import Any, overload

from nybble import schemes
from nybble._arguments import check_type, dtype_name, seed_for
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.jit.tracing import registry
from nybble.jit.tracing.evaluation import evaluate
from nybble.jit.tracing.graph import Graph, graph_of, placeholders
from nybble.jit.tracing.source import source_of
from nybble.jit.tracing.value import Value, number
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

MAX_ARGUMENTS = 8
_OPTIONS = ("out_dtype", "out_scheme", "seed")


class Function:
    """An elementwise function of tensors, made by `jit.function`. It can be copied and pickled.

    With one argument it can be the `activation` of `nybble.matmul`. With one or two it can be that of
    `te.LayerNormMLP` and `nybble.fused.activation`, where two are the halves of a gate.

    Attributes:
        key: A digest of its code.
    """

    def __init__(self, name: str, graph: Graph, defaults: dict[str, float], debug: bool, lineinfo: bool) -> None:
        self.__name__ = name
        self.key = registry.define(name, graph, debug, lineinfo)
        self._graph = graph
        self._names = graph.names
        self.defaults = defaults
        self._flags = debug, lineinfo

    @property
    def arity(self) -> int:
        """How many arguments it takes."""
        return len(self._names)

    @property
    def source(self) -> str:
        """The generated C++."""
        return source_of(self._graph, any(self._flags))

    def __call__(
        self,
        /,
        *arguments: Any,
        out_dtype: object = None,
        out_scheme: str | Scheme | None = None,
        seed: int | None = None,
        **named: Any,
    ) -> Any:
        """Each argument is a PyTorch tensor, a NumPy array, a `QuantizedTensor` or a number, and they broadcast.

        Args:
            out_dtype: What the float32 result is rounded to. By default the type that the arguments with a dimension
                share, or float32 if they differ or if there is an `out_scheme`.
            out_scheme: Returns `nybble.quantize` of the result, by rows, and records no gradient.
            seed: Of a stochastic `out_scheme`.
        """
        if named or len(arguments) != self.arity:
            arguments = self._bind(arguments, named)
        like = _first_array(arguments)
        if like is None:
            return self._inline(arguments, out_dtype is None and out_scheme is None and seed is None)
        if seed is not None and out_scheme is None:
            raise ArgumentError(f"{self.__name__}: seed needs an out_scheme")
        dtype = None if out_dtype is None else dtype_name("out_dtype", out_dtype)
        if "torch" in sys.modules and isinstance(like, sys.modules["torch"].Tensor):
            import nybble.jit.tracing.autograd as autograd

            return autograd.call(self.__name__, self.key, arguments, like, dtype, out_scheme, seed)
        inputs = [self._as_numpy(i, x) for i, x in enumerate(arguments)]
        if out_scheme is None:
            return evaluate(self.key, inputs, dtype)
        scheme = schemes.scheme(out_scheme)
        return evaluate(self.key, inputs, dtype, scheme, seed_for(like, seed, scheme.rounding == "stochastic"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.__name__, self._graph, self.defaults, *self._flags)

    def __repr__(self) -> str:
        return f"<jit.function {self.__name__}({', '.join(self._names)})>"

    def _bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(arguments) :]
        given = {**self.defaults, **named}
        if len(arguments) > self.arity or any(name not in rest for name in named) or any(n not in given for n in rest):
            came = " and ".join([f"{len(arguments)} arguments", *named])
            raise ArgumentTypeError(f"{self.__name__} got {came}, expected: {', '.join(self._names)}")
        return (*arguments, *[given[name] for name in rest])

    def _inline(self, arguments: tuple[Any, ...], has_no_options: bool) -> Value:
        if not any(isinstance(x, Value) for x in arguments):
            raise ArgumentTypeError(f"{self.__name__} got only numbers, expected a tensor among its arguments")
        if not has_no_options:
            raise ArgumentError(f"{self.__name__} is called inside another function, where it takes no {_OPTIONS}")
        return self._graph.replay([number(x) for x in arguments])[self._graph.results[0]]

    def _as_numpy(self, position: int, x: Any) -> Any:
        import numpy as np

        if isinstance(x, numbers.Real):
            return np.array(x, dtype=np.float32)
        if hasattr(x.data if isinstance(x, QuantizedTensor) else x, "requires_grad"):
            raise ArgumentTypeError(f"{self.__name__}: argument {position + 1} is PyTorch's, but an earlier one is not")
        return x


def _first_array(arguments: tuple[Any, ...]) -> Any:
    for x in arguments:
        if isinstance(x, QuantizedTensor):
            return x.data
        if hasattr(x, "__dlpack__") or not isinstance(x, (Value, numbers.Real)):
            return () if x is None else x  # C++ says what is wrong with it
    return None


def _checked_parameters(name: str, body: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(body).parameters.values())
    if not 1 <= len(parameters) <= MAX_ARGUMENTS:
        raise ArgumentError(f"{name} has {len(parameters)} parameters, expected 1 to {MAX_ARGUMENTS}")
    for p in parameters:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.name in _OPTIONS:
            raise ArgumentError(f"{name} has the parameter {p}, expected single values not called any of {_OPTIONS}")
        if p.default is not p.empty:
            check_type(f"the default of {p.name}", p.default, numbers.Real)
    return parameters


@overload
def function(body: Callable[..., Any], *, debug: bool = False, lineinfo: bool = False) -> Function: ...
@overload
def function(*, debug: bool = False, lineinfo: bool = False) -> Callable[[Callable[..., Any]], Function]: ...
def function(body: Callable[..., Any] | None = None, *, debug: bool = False, lineinfo: bool = False) -> Any:
    """A decorator that turns a Python function of single values into a compiled `Function` of tensors.

    `body` runs once, now, on placeholders. So loops and calls unroll, other variables keep the values that they have
    now, and a choice between values takes `where`. The code compiles for each device and mix of types when that first
    runs, which on a CPU needs a C++ compiler.

    Args:
        debug: Compiles without optimisation, with Python's lines and argument names for gdb and cuda-gdb.
        lineinfo: Keeps Python's lines for profilers, in optimised code.
    """
    check_type("debug", debug, bool)
    check_type("lineinfo", lineinfo, bool)
    if body is None:
        return functools.partial(function, debug=debug, lineinfo=lineinfo)
    if not callable(body) or isinstance(body, Function):
        raise ArgumentTypeError(f"jit.function got a {type(body).__name__}, expected a Python function")
    name = str(getattr(body, "__name__", type(body).__name__))
    parameters = _checked_parameters(name, body)
    code = getattr(body, "__code__", None)
    inputs = placeholders(len(parameters), (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 1))
    named = {p.name: x for p, x in zip(parameters, inputs, strict=True) if p.kind == p.KEYWORD_ONLY}
    result = body(*inputs[: len(inputs) - len(named)], **named)
    if not isinstance(result, Value | numbers.Real):
        raise ArgumentTypeError(f"{name} returned a {type(result).__name__}, expected one value")
    graph = graph_of([p.name for p in parameters], inputs, [number(result)])
    defaults = {p.name: float(p.default) for p in parameters if p.default is not p.empty}
    traced = Function(name, graph, defaults, debug, lineinfo)
    traced.__doc__ = body.__doc__
    return traced
