"""Traces by key. A key is a digest of the code, so it means the same in every process and in cached graphs."""

from __future__ import annotations

import functools
import hashlib

from nybble import _core
from nybble.errors import ArgumentError
from nybble.jit.tracing.derivatives import differentiate
from nybble.jit.tracing.graph import Graph
from nybble.jit.tracing.source import cost_of, source_of

_definitions: dict[str, tuple[str, Graph, bool, bool]] = {}


def define(name: str, graph: Graph, debug: bool, lineinfo: bool) -> str:
    """Makes the function known to C++, and returns its key."""
    arity, with_lines = len(graph.names), debug or lineinfo
    value = source_of(graph, with_lines)
    can_be_activation = arity <= 2
    gradient = source_of(differentiate(graph, range(arity)), with_lines) if can_be_activation else ""
    ops = [step.op for step in graph.steps]  # some that are spelt alike have different gradients
    key = "jit:" + hashlib.sha256(repr((name, value, ops, debug, lineinfo)).encode()).hexdigest()[:32]
    printable = name.encode(errors="backslashreplace").decode()
    _core.define_function(key, printable, arity, value, gradient, cost_of(graph), debug, lineinfo)
    _definitions[key] = name, graph, debug, lineinfo
    return key


def derivative_path(path: str, argument: int) -> str:
    """Names the function that takes one more argument, the result's gradient, and gives the gradient of `argument`."""
    return f"{path}/{argument}"


@functools.cache
def key_at(path: str) -> str:
    """`path` is a key, or comes from `derivative_path`."""
    parent, _, argument = path.rpartition("/")
    if not parent:
        if path not in _definitions:
            raise ArgumentError(f"the function {path} has not been defined in this process")
        return path
    name, graph, debug, lineinfo = _definitions[key_at(parent)]
    return define(f"the gradient of {name}", differentiate(graph, [int(argument)]), debug, lineinfo)
