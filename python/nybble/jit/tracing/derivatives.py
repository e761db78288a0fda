"""Reverse-mode differentiation of a trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from nybble.jit.tracing.graph import Graph, graph_of, placeholders
from nybble.jit.tracing.operations import copysign, cos, exp, log, sin, where
from nybble.jit.tracing.value import Value, at_line, number


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return where(loses, 0, where(ties, 0.5 * g, g))


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


# From the gradient `g` of a result `y`, and the operands, the gradient of each operand or None.
# An operation that is not here passes none on.
_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "+": lambda g, y, a, b: (g, g),
    "-": lambda g, y, a, b: (g, -g),
    "*": lambda g, y, a, b: (g * b, g * a),
    "/": lambda g, y, a, b: (g / b, -(g / b) * y),
    "negate": lambda g, y, x: (-g,),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "minimum": lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, b > a, a == b)),
    "maximum": lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    "at_least": lambda g, y, x, low: (where(x < low, 0, g), where(x < low, g, 0)),
    "at_most": lambda g, y, x, high: (where(x > high, 0, g), where(x > high, g, 0)),
    "abs": lambda g, y, x: (g * _sign(x),),
    "copysign": lambda g, y, x, sign: (g * _sign(x) * copysign(1, sign), None),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sin": lambda g, y, x: (g * cos(x),),
    "cos": lambda g, y, x: (-g * sin(x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi) * exp(-x * x)),),
    "normal_cdf": lambda g, y, x: (g * (exp(-0.5 * x * x) * math.sqrt(0.5 / math.pi)),),
    "pow": lambda g, y, x, n: (where(n == 0, 0, g * n * x ** (n - 1)), where((x == 0) & (n >= 0), 0, g * y * log(x))),
    "round_to": lambda g, y, x: (g,),
}


def differentiate(graph: Graph, arguments: Iterable[int]) -> Graph:
    """Takes the inputs of `graph` and then the gradient of its result, and gives the gradients of `arguments`."""
    *inputs, incoming = placeholders(len(graph.names) + 1, graph.line)
    values = graph.replay(inputs)
    totals = {graph.results[0]: incoming}
    for position, (op, operands, _, line) in reversed(list(enumerate(graph.steps))):
        if position not in totals or op not in _RULES:
            continue
        with at_line(line):
            parts = _RULES[op](totals[position], values[position], *[values[i] for i in operands])
            for i, part in zip(operands, parts, strict=True):
                if part is not None:
                    totals[i] = totals[i] + part if i in totals else part
    with at_line(graph.line):
        results = [totals[i] if i in totals else number(0) for i in arguments]
    return graph_of((*graph.names, "gradient"), [*inputs, incoming], results)
