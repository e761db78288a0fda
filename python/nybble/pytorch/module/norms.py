"""Transformer Engine's LayerNorm and RMSNorm."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from nybble._arguments import check_eps, check_size, check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.functional.normalize import normalize
from nybble.pytorch.module.base import Device, default_device, leave_meta_device
from nybble.pytorch.runtime.state_dict import ExtraStateModule
from nybble.pytorch.support.dtypes import check_floating

Tensor = torch.Tensor


def _either(owner: str, **spellings: object) -> Any:
    """The value of an argument that has a second, older name."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise ArgumentError(f"{owner}: {' and '.join(spellings)} are both given, expected one of them")
    return given[0] if given else None


class _Norm(ExtraStateModule):
    _kind: ClassVar[str]
    weight: Tensor

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        shape = _either(owner, normalized_shape=normalized_shape, hidden_size=hidden_size)
        sizes = shape if isinstance(shape, Iterable) else [shape]
        self.normalized_shape = tuple(check_size(owner, "normalized_shape", size) for size in sizes)
        if not self.normalized_shape:
            raise ArgumentError(f"{owner}: normalized_shape is empty, expected one size or more")
        dtype = _either(owner, dtype=dtype, params_dtype=params_dtype) or torch.get_default_dtype()
        check_floating(owner, "dtype", dtype)
        self.eps = check_eps(owner, eps)
        self.sequence_parallel = sequence_parallel
        self.zero_centered_gamma = bool(zero_centered_gamma)

        device = default_device() if device is None else device
        for name in ("weight", "bias") if self._kind == "layer" else ("weight",):
            parameter = torch.nn.Parameter(torch.empty(self.normalized_shape, dtype=dtype, device=device))
            if sequence_parallel is not None:
                vars(parameter)["sequence_parallel"] = sequence_parallel
            setattr(self, name, parameter)
        if not self.weight.is_meta:
            self.reset_parameters()

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """Initialises the parameters, first creating those on the meta device. With `defer_init` it does nothing."""
        for name, _ in [] if defer_init else list(self.named_parameters(recurse=False)):
            leave_meta_device(self, name)
            with torch.no_grad():
                getattr(self, name).fill_(1 if name == "weight" and not self.zero_centered_gamma else 0)

    def forward(self, input: Tensor) -> Tensor:
        """The result has the dtype of `torch.autocast` if that is on, and else the weight's."""
        weight = self.weight
        bias: Tensor | None = self.bias if self._kind == "layer" else None  # type: ignore[assignment]
        settings = self._kind, self.eps, self.zero_centered_gamma, weight.dtype
        if weight.ndim == 1:
            return normalize(input, weight, bias, *settings)
        check_type("input", input, Tensor)
        if input.shape[-weight.ndim :] != weight.shape:
            raise ShapeError(f"norm: input has shape {list(input.shape)}, expected it to end with {list(weight.shape)}")
        flat_bias = None if bias is None else bias.flatten()
        return normalize(input.flatten(-weight.ndim), weight.flatten(), flat_bias, *settings).view(input.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, computed in float32. It is not a `torch.nn.LayerNorm`.

    Args:
        normalized_shape: The last dimensions of the input, normalized together. `hidden_size` is its old name.
        sequence_parallel: Is set as an attribute of the parameters, for a framework that then sums their gradients.
        zero_centered_gamma: Multiplies by `1 + weight`, and starts the weight at 0.
        device: By default CUDA if there is a GPU. With "meta", nothing is allocated until `reset_parameters`.
        dtype: Of the parameters. `params_dtype` is its old name.
        sm_margin: A hint that changes no result, and does nothing.
    """

    _kind = "layer"
    bias: Tensor


class RMSNorm(_Norm):
    """`x / sqrt(mean(x^2) + eps) * weight`, computed in float32. The arguments are those of `LayerNorm`."""

    _kind = "rms"
