"""A finished trace: its operations in order, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nybble.errors import ArgumentError
from nybble.jit.tracing.value import Line, Value, at_line


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...]  # earlier steps
    detail: Any
    line: Line


class Graph(NamedTuple):
    """The first steps are the inputs. No two steps do the same, and each of the others leads to a result."""

    names: tuple[str, ...]
    line: Line  # of the definition
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def replay(self, inputs: Sequence[Value]) -> list[Value]:
        """The value of each step, for other inputs."""
        values = list(inputs)
        for op, operands, detail, line in self.steps[len(inputs) :]:
            with at_line(line):
                values.append(Value(op, *[values[i] for i in operands], detail=detail))
        return values


def placeholders(count: int, line: Line) -> list[Value]:
    with at_line(line):
        return [Value("input", detail=i) for i in range(count)]


def graph_of(names: Sequence[str], inputs: Sequence[Value], results: Sequence[Value]) -> Graph:
    steps = [Step(x.op, (), x.detail, x.line) for x in inputs]
    positions = {id(x): i for i, x in enumerate(inputs)}
    known: dict[tuple[str, tuple[int, ...], str], int] = {}
    pending = list(reversed(results))  # not recursion, as an unrolled loop can be thousands deep
    while pending:
        value = pending[-1]
        if missing := [x for x in value.operands if id(x) not in positions]:
            pending += reversed(missing)
        elif id(pending.pop()) not in positions:
            if value.op == "input":
                raise ArgumentError("a jit.function uses a traced value of another one: pass it as an argument")
            operands = tuple(positions[id(x)] for x in value.operands)
            positions[id(value)] = known.setdefault((value.op, operands, repr(value.detail)), len(steps))
            if positions[id(value)] == len(steps):
                steps.append(Step(value.op, operands, value.detail, value.line))
    return Graph(tuple(names), inputs[0].line, tuple(steps), tuple(positions[id(x)] for x in results))
