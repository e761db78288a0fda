# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

from nybble._core import Scheme

def stored_nbytes(scheme: Scheme, shape: Sequence[int], /) -> int: ...
def store_values(codes: Any, scheme: Scheme, values: Any, /) -> None: ...
def stored_values(codes: Any, scheme: Scheme, shape: Sequence[int], dtype: str, /) -> Any: ...
def stored_gemm_copy(codes: Any, stored: Scheme, shape: Sequence[int], scheme: Scheme, columnwise: bool, /) -> Any: ...
def route_by_mask(mask: Any, experts: int, offsets: Any, rows: int, links: Any) -> None: ...
def route_by_index(choices: Any, slots: int, rows: int, links: Any, /) -> None: ...
def spread_rows(tokens: Any, links: Any, rows: int, weights: Any, dot_with: Any) -> tuple[Any, Any]: ...
def combine_rows(rows: Any, links: Any, weights: Any) -> Any: ...
def adam_step(
    updates: list[tuple[Any, ...]],
    gradient_scale: float,
    lr: float,
    weight_decay: float,
    decoupled: bool,
    beta1: float,
    beta2: float,
    eps: float,
    step: int | None,
) -> None: ...
def sgd_step(
    updates: list[tuple[Any, ...]],
    gradient_scale: float,
    lr: float,
    weight_decay: float,
    decoupled: bool,
    momentum: float,
    dampening: float,
    nesterov: bool,
    /,
) -> None: ...
def cross_entropy(logits: Any, targets: Any, ignored: int, smoothing: float, mean: bool, /) -> tuple[Any, Any]: ...
def cross_entropy_backward(
    logits: Any, targets: Any, ignored: int, smoothing: float, mean: bool, normalizers: Any, grad: Any, /
) -> Any: ...
