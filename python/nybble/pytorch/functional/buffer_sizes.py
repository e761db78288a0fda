"""The sizes of quantized buffers, for shape functions."""

from collections.abc import Iterator, Sequence
from typing import Any

from nybble.schemes import Scheme

ALIGNMENT = 256


def _ceil_div(size: Any, step: int) -> Any:
    return (size + step - 1) // step


def _round_up(size: Any, step: int) -> Any:
    return _ceil_div(size, step) * step


def columnwise_nbytes(scheme: Scheme, depth: Any, lines: Any, packed: bool) -> Any:
    """The size of `QuantizedTensor::buffer()` for a [depth, lines] matrix, in arithmetic that takes symbolic sizes."""
    across, along = scheme.block_shape
    per_byte = scheme.codes_per_byte
    scale_bytes = 4 if scheme.scale_format == "float32" else 1
    depth = _round_up(depth, 16) if scheme.hadamard else depth
    scale_lines = _ceil_div(lines, across) if across else 1
    blocks = _ceil_div(depth, along) if along else 1
    codes = depth * _ceil_div(lines, per_byte)
    if packed:
        codes = _round_up(lines, 16) * (_round_up(depth, min(max(along, 32), 128)) // per_byte)
        if scale_bytes == 1 and 0 < along <= 32:
            scale_lines, blocks = _round_up(lines, 128), _round_up(blocks, 4)
        elif across == 1:
            scale_lines = _round_up(lines, 16)
        elif across:
            blocks = _round_up(blocks, 4)
    nbytes = _round_up(codes, 16) + scale_lines * blocks * scale_bytes
    if scheme.global_scope == "none":
        return nbytes
    return _round_up(nbytes, 16) + 4 * (lines if scheme.global_scope == "row" else 1)


def experts_nbytes(scheme: Scheme, tokens: Any, lines: Any, packed: bool, experts: int) -> Any:
    """Room for every expert's column-wise input, each aligned, however they share out the tokens.

    Each part of a buffer grows in equal steps, and an expert wastes less than the one step that a single token takes.
    """
    step = columnwise_nbytes(scheme, 1, lines, packed) + 2 * ALIGNMENT
    return columnwise_nbytes(scheme, tokens, lines, packed) + experts * step


def expert_spans(scheme: Scheme, tokens: Sequence[int], lines: int, packed: bool) -> Iterator[slice]:
    """Where each expert's buffer lies in that room."""
    start = 0
    for count in tokens:
        nbytes = columnwise_nbytes(scheme, count, lines, packed)
        yield slice(start, start + nbytes)
        start += _round_up(nbytes, ALIGNMENT)
