"""A trace as C++, for include/nybble/numerics/formula.h. Nothing that a user has named is copied in unchecked."""

from __future__ import annotations

import ctypes
import math
import os
import re

from nybble.jit.tracing.graph import Graph, Step
from nybble.jit.tracing.operations import WIDE_FORMATS
from nybble.jit.tracing.value import CONDITIONS, Line
from nybble.schemes import FORMATS

_LIBRARY = "::nybble::elementary::"
_SPELLINGS = {
    **{op: f"{{}} {op} {{}}" for op in ("+", "-", "*", "/", *CONDITIONS)},
    "!": "!{}",
    "negate": "-{}",
    "detach": "{}",
    "where": "{} ? {} : {}",
    "at_least": _LIBRARY + "maximum({}, {})",
    "at_most": _LIBRARY + "minimum({}, {})",
}
_INSTRUCTIONS = ("abs", "ceil", "copysign", "floor", "fma", "maximum", "minimum", "rint", "sqrt", "trunc")
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue contract_assert
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend goto if
    import inline int long module mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq""".split()  # noqa: SIM905
)


def _literal(value: float) -> str:
    rounded = ctypes.c_float(value)
    if math.isfinite(rounded.value) and not 0 < abs(rounded.value) < 2**-126:
        return f"({rounded.value:#.9g}F)"
    return f"{_LIBRARY}from_bits({ctypes.c_uint32.from_buffer(rounded).value:#x}U)"


def _expression(step: Step, operands: list[str]) -> str:
    if step.op in _SPELLINGS:
        return _SPELLINGS[step.op].format(*operands)
    name = step.op
    if name == "round_to" and step.detail in WIDE_FORMATS:
        name += "_" + step.detail
    elif name == "round_to":
        name += f"<static_cast<::nybble::Format>({FORMATS.index(step.detail)})>"
    return f"{_LIBRARY}{name}({', '.join(operands)})"


def _directive(line: Line) -> str:
    path, number = line
    # NVRTC copies a quote into the PTX unescaped.
    escaped = re.sub(rb"[^\w ./<>+-]", lambda match: b"\\%03o" % match[0][0], os.fsencode(path.replace('"', "'")))
    return f'#line {max(number, 1)} "{escaped.decode()}"\n'


def _parameters(names: tuple[str, ...]) -> list[str]:
    """Python's names, where those can only be names in C++ too."""
    return [
        name if _PLAIN_NAME.fullmatch(name) and name not in _RESERVED and name not in names[:i] else f"_argument{i + 1}"
        for i, name in enumerate(names)
    ]


def cost_of(graph: Graph) -> int:
    """About how many instructions the source takes."""
    return sum(1 if step.op in _SPELLINGS or step.op in _INSTRUCTIONS else 20 for step in graph.steps if step.operands)


def source_of(graph: Graph, with_lines: bool) -> str:
    """Without lines, the text and so the cached code stay the same when the function moves."""
    parameters = _parameters(graph.names)
    spelt = list(parameters)
    statements = [(graph.line, f"NYBBLE_FORMULA void traced(float {', float '.join(parameters)}, float* _results) {{")]
    for step in graph.steps[len(parameters) :]:
        if step.op == "constant":
            spelt.append(_literal(step.detail))
            continue
        spelt.append(f"_{len(spelt)}")
        kind, value = "bool" if step.op in CONDITIONS else "float", _expression(step, [spelt[i] for i in step.operands])
        statements.append((step.line, f"  const {kind} {spelt[-1]} = {value};"))
    statements += [
        (graph.steps[step].line, f"  _results[{i}] = {spelt[step]};") for i, step in enumerate(graph.results)
    ]
    inputs = "".join(f"inputs[{i}], " for i in range(len(parameters)))
    entry = f"NYBBLE_FORMULA void evaluate(const float* inputs, float* results) {{ traced({inputs}results); }}"
    statements += [(statements[-1][0], "}"), (graph.line, entry)]
    body = "".join((_directive(line) if with_lines else "") + text + "\n" for line, text in statements)
    return f'#include "nybble/numerics/formula.h"\nnamespace nybble::formula {{\n{body}}}\n'
