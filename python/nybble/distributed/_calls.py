"""The one way from a collective's arguments into C++, eagerly or from a compiled graph."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from nybble import _core, schemes
from nybble._arguments import Array, check_type, dtype_name, seed_for
from nybble.distributed._elements import FLOATS, FP8_FORMATS, as_bytes, as_tensor, dense
from nybble.distributed.communicator import Communicator, communicator_of, process_group
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.schemes import Scheme

Settings: TypeAlias = tuple[Any, ...]
"""The arguments of `native_options`."""

_REDUCTIONS = ("all_reduce", "reduce_scatter", "explain")
_SCHEME_FIELDS = tuple(field.name for field in dataclasses.fields(Scheme))


def _checked_options(
    scheme: str | Scheme | None, format: str | None, op: str, accumulate: Any, algorithm: str | None, seed: int | None
) -> _core.CollectiveOptions:
    check_type("op", op, str)
    for name, value in (("format", format), ("algorithm", algorithm)):
        if value is not None:
            check_type(name, value, str)
    return _core.CollectiveOptions(
        None if scheme is None else schemes.scheme(scheme).native,
        format,
        op,
        dtype_name("accumulate", accumulate),
        algorithm,
        None if seed is None else seed_for(None, seed, True),
    )


_cached_options = functools.lru_cache(maxsize=256, typed=True)(_checked_options)


def native_options(settings: Settings) -> _core.CollectiveOptions:
    try:
        return _cached_options(*settings)
    except TypeError:  # which may only say that one cannot be hashed
        return _checked_options(*settings)


def prepare(kind: str, x: torch.Tensor, settings: Settings) -> tuple[torch.Tensor, _core.CollectiveOptions]:
    """`x` as floats, FP8 codes or bytes, and the options that say which."""
    scheme, format, *others = settings
    if x.dtype in FP8_FORMATS:
        if format not in (None, FP8_FORMATS[x.dtype]):
            raise ArgumentError(f"{kind}: format is {format!r}, but the tensor is {x.dtype}")
        format = FP8_FORMATS[x.dtype]
    elif x.dtype not in FLOATS and x.dtype != torch.uint8 and (kind in _REDUCTIONS or scheme or format):
        raise ArgumentTypeError(f"{kind}: the tensor is {x.dtype}, expected float32, bfloat16, float16 or FP8")
    return _lowered(kind, dense(x)), native_options((scheme, format, *others))


def _lowered(kind: str, x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype in FLOATS else as_bytes(kind, "the tensor", x)


def call(kind: str, x: Array, out: Array, group: Any, settings: Settings, *extra: Any) -> None:
    """`extra` is the root of a broadcast, or the element counts of an all-to-all."""
    if torch.compiler.is_compiling():
        _trace(kind, x, out, group, settings, extra)
        return
    method = getattr(communicator_of(kind, group).native, kind)
    # C++ checks the rest of the usual case, which is then a microsecond cheaper.
    if (
        type(x) is torch.Tensor
        and out is x
        and x.dtype in FLOATS
        and x.is_contiguous()
        and not x.is_meta
        and not x.is_neg()
    ):
        method(x, x, native_options(settings), *extra)
    else:
        _call_on_any(kind, method, as_tensor(kind, "t", x), as_tensor(kind, "out", out, written=True), settings, extra)


def _call_on_any(
    kind: str, method: Any, x: torch.Tensor, out: torch.Tensor, settings: Settings, extra: Sequence[Any]
) -> None:
    if out.dtype != x.dtype:
        raise ArgumentTypeError(f"{kind}: out is {out.dtype}, expected {x.dtype} like t")
    if x.layout != torch.strided or out.layout != torch.strided:
        raise ArgumentTypeError(f"{kind}: the layouts are {x.layout} and {out.layout}, expected dense tensors")
    source, options = prepare(kind, x, settings)
    if x.is_meta and out.is_meta:
        return
    if kind == "all_to_all":
        extra = [[count * x.itemsize // source.itemsize for count in counts] for counts in extra]
    result = dense(out)
    method(source, _lowered(kind, result), options, *extra)
    if result is not out:
        out.copy_(result)


def _trace(kind: str, x: Array, out: Array, group: Any, settings: Settings, extra: Sequence[Any]) -> None:
    if isinstance(group, Communicator):
        raise ArgumentTypeError(f"{kind}: group is a Communicator, expected a ProcessGroup under torch.compile")
    scheme, format, op, accumulate, algorithm, seed = settings
    spelt = tuple(getattr(scheme, name) for name in _SCHEME_FIELDS) if isinstance(scheme, Scheme) else scheme
    text = f"{(spelt, format, op, str(accumulate), algorithm, seed)}"
    numbers = [*extra[0], *extra[1]] if kind == "all_to_all" else list(extra)
    _traced(None if x is out else x, out, kind, "" if group is None else group.group_name, text, numbers)


@torch.library.custom_op("nybble::narrow_collective", mutates_args=("out",))
def _traced(
    x: torch.Tensor | None, out: torch.Tensor, kind: str, group_name: str, settings: str, numbers: Sequence[int]
) -> None:
    group = dist.distributed_c10d._resolve_process_group(group_name) if group_name else None  # type: ignore[arg-type, attr-defined]
    size = process_group(group).size()
    extra = (numbers[:size], numbers[size:]) if kind == "all_to_all" else numbers
    call(kind, out if x is None else x, out, group, _parsed(settings), *extra)


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Settings:
    scheme, *others = ast.literal_eval(text)
    return Scheme(*scheme) if isinstance(scheme, tuple) else scheme, *others
