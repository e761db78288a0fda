"""The norms and activations of the fused layers, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError

Tensor = torch.Tensor

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
_GATED = dict(zip(("geglu", "qgeglu", "reglu", "sreglu", "swiglu"), _PLAIN.values(), strict=True), glu=torch.sigmoid)


def is_gated(name: str) -> bool:
    if name not in (*_PLAIN, *_GATED, "clamped_swiglu"):
        raise ArgumentError(f"activation is {name!r}, expected one of: {', '.join([*_PLAIN, *_GATED])}, clamped_swiglu")
    return name not in _PLAIN


def activate(x: Tensor, name: str, params: Mapping[str, float]) -> Tensor:
    if name in _PLAIN:
        return _PLAIN[name](x)
    a, b = x.chunk(2, dim=-1)
    if name in _GATED:
        return _GATED[name](a) * b
    limit = params.get("limit", 7.0)
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return a * torch.sigmoid(params.get("alpha", 1.702) * a) * (b + params.get("glu_linear_offset", 1.0))


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool) -> Tensor:
    autocasting = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocasting else x.dtype
    gamma = weight.float() + 1 if zero_centered_gamma else weight.float()
    if bias is None:
        return F.rms_norm(x.float(), gamma.shape, gamma, eps).to(dtype)
    return F.layer_norm(x.float(), gamma.shape, gamma, bias.float(), eps).to(dtype)
