"""The call into C++, which records no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nybble import _core
from nybble._arguments import Array
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor


def evaluate(
    key: str, inputs: Sequence[Any], dtype: str | None, scheme: Scheme | None = None, seed: int | Array = 0
) -> Any:
    quantized = 0
    for i, x in enumerate(inputs):
        if isinstance(x, QuantizedTensor):
            quantized |= 1 << i
    if scheme is None:
        return _core.evaluate_function(key, inputs, quantized, dtype)
    return QuantizedTensor(scheme, *_core.evaluate_function(key, inputs, quantized, dtype, scheme.native, seed))
