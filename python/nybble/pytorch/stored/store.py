"""The memory behind a `te.QuantizedTensor`, which its views and aliases share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from nybble import _core
from nybble._arguments import dtype_name, refuse_unless
from nybble.errors import ShapeError
from nybble.pytorch.support.operators import operator
from nybble.schemes import Scheme, from_literal

Tensor = torch.Tensor


@functools.lru_cache(maxsize=256)
def key_of(scheme: Scheme) -> str:
    """A literal that rebuilds `scheme`, so that a compiled graph or a file can name it."""
    refuse_unless("a weight that is stored quantized", "rounding", scheme.rounding, "nearest")
    return repr(dataclasses.astuple(scheme))


@operator(lambda codes, key, shape, dtype: codes.new_empty(shape, dtype=dtype))
def _stored_values(codes: Tensor, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _core.stored_values(codes, from_literal(key).native, shape, dtype_name("dtype", dtype))  # type: ignore[no-any-return]


@operator(lambda codes, key, values: None, mutates=["codes"])
def _store_values(codes: Tensor, key: str, values: Tensor) -> None:
    _core.store_values(codes, from_literal(key).native, values)
    torch.autograd.graph.increment_version(codes)  # a backward pass may have saved them


@dataclasses.dataclass(eq=False)
class Store:
    """`codes` is one buffer with the row-wise codes and their scales. If there is a `master`, they are its rounding.

    Attributes:
        initial: Under `preserve_high_precision_init_val`, the values before quantization, until they are cleared.
        initial_amax: The least amax by which the first values are scaled.
        is_rewritten: Whether an operation has written since. DDP's broadcast does, and leaves other ranks' `initial`
            unlike rank 0's, so no rank may start from its own.
    """

    codes: Tensor
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    master: Tensor | None = None
    preserves_initial: bool = False
    initial: Tensor | None = None
    initial_amax: float = 0.0
    is_rewritten: bool = False

    @classmethod
    def zeros(cls, key: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Store:
        dtype_name("the type of a quantized tensor", dtype)
        if not shape:
            raise ShapeError("a quantized tensor has shape [], expected at least 1 dimension")
        nbytes = _core.stored_nbytes(from_literal(key).native, shape)
        return cls(torch.zeros(nbytes, dtype=torch.uint8, device=device), key, tuple(shape), dtype)

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        return _stored_values(self.codes, self.key, self.shape, dtype or self.dtype)

    def values(self) -> Tensor:
        return self.dequantized() if self.master is None else self.master

    def keep_master(self) -> Tensor:
        if self.master is None:
            with torch.inference_mode(False):
                self.master = self.dequantized()
        return self.master

    def quantize(self, values: Tensor) -> None:
        """Rewrites the codes in place, because a CUDA graph may hold their address."""
        _store_values(self.codes, self.key, values)

    def initial_codes(self, values: Tensor) -> Tensor:
        """What `codes` are if `values` are the first ones."""
        scheme, codes = from_literal(self.key), torch.zeros_like(self.codes)
        _store_values(codes, key_of(scheme.replace(amax_floor=max(scheme.amax_floor, self.initial_amax))), values)
        return codes

    def copy(self, dtype: torch.dtype, device: torch.device) -> Store:
        master = None if self.master is None else self.master.to(device, dtype, copy=True)
        result = dataclasses.replace(self, codes=self.codes.to(device, copy=True), dtype=dtype, master=master)
        if master is not None and dtype != self.dtype:
            result.quantize(master)
        return result

    def assign(self, other: Store) -> None:
        """Takes the very codes, and any master copy, of a store with the same scheme and shape."""
        self.codes.copy_(other.codes)
        if other.master is None:
            self.master = None
            return
        master = self.keep_master().copy_(other.master)
        if other.dtype != self.dtype:
            self.quantize(master)
