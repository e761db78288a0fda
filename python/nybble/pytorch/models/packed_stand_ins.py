"""What a packed layer has in the place of a parameter."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from nybble.errors import NybbleError
from nybble.pytorch.models.packed_product import packed_rows, product
from nybble.pytorch.models.packed_weight import PARTS
from nybble.pytorch.support.dtypes import DTYPE_NAMES

Tensor = torch.Tensor


class _NoValuesError(NybbleError, AttributeError):
    def __str__(self) -> str:
        return (
            "this weight is packed, so it cannot be changed or used as a tensor. Merging an adapter would round much "
            "of it away: keep the adapter apart, or merge it into the 16-bit model and quantize that. "
            "te.packed_weights(layer) gives the codes and scales"
        )


class StandIn:
    """Is where the parameter was, for code that asks for its shape, type or device. It has no values."""

    requires_grad = False
    _is_hf_initialized = True

    def __init__(self, parameter: Tensor, buffers: dict[str, Any], codes: str) -> None:
        self.shape, self.ndim, self.dtype = parameter.shape, parameter.ndim, parameter.dtype
        self._buffers, self._codes = buffers, codes

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def device(self) -> torch.device:
        return self._buffers[self._codes].device  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoValuesError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _NoValuesError


class Operand(StandIn):
    """The weight of a layer that keeps its own forward. `F.linear` and `F.embedding` take it."""

    key: str

    def _unconverted(self, *_: Any, **__: Any) -> Operand:
        """Routers convert their weight to their input's type, which a packed product has no need of."""
        return self

    to = type = float = _unconverted

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is not F.linear and func is not F.embedding) or len(args) < 2 or not isinstance(args[1], Operand):
            raise _NoValuesError
        x, weight = args[:2]
        parts = [weight._buffers[f"weight_{part}"] for part in PARTS]
        if func is F.embedding:
            return packed_rows(x, parts[0], parts[1], parts[2], DTYPE_NAMES[weight.dtype], weight.key)
        return product(x, parts, args[2] if len(args) > 2 else (kwargs or {}).get("bias"), None, weight.key)
