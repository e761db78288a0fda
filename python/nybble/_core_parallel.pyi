# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

from nybble._core import Recipe, Scheme

def wide_amaxes(x: Any, request: tuple[Any, ...], for_gemm: bool, /) -> tuple[Any, Any]: ...
def quantize_shard(
    x: Any,
    request: tuple[Any, ...],
    for_gemm: bool,
    stream: int,
    is_shared: bool,
    rowwise_amaxes: Any,
    columnwise_amaxes: Any,
) -> tuple[Any, Any, Any]: ...
def buffer_spans(scheme: Scheme, shape: Sequence[int], columnwise: bool, /) -> list[tuple[int, int]]: ...
def buffer_for_gemm(buffer: Any, scheme: Scheme, shape: Sequence[int], columnwise: bool, /) -> Any: ...
def multiply_buffers(
    recipe: Recipe,
    a: Any,
    w: Any,
    weight_shape: Sequence[int],
    backward: bool,
    bias: Any,
    out_shape: Sequence[int],
    out_dtype: str | None,
) -> Any: ...
