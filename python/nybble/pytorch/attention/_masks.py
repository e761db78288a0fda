"""Transformer Engine's mask types, masks and biases, checked and put in the kernels' terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from nybble._arguments import check_choice
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention._common import check_device, check_holds
from nybble.pytorch.attention._problem import UNBOUNDED
from nybble.pytorch.support.dtypes import check_floating

Tensor = torch.Tensor
Mask = Tensor | Sequence[Tensor] | None
Window = tuple[int, int] | None

_MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding,causal",
    "causal,padding",
    "padding_causal_bottom_right",
    "arbitrary",
)


class Masking(NamedTuple):
    is_padded: bool
    is_causal: bool
    is_arbitrary: bool
    left: int
    right: int
    bottom_right: bool


def parse_masking(mask_type: str, window: Window, bottom_right: bool | None, is_cached: bool = False) -> Masking:
    check_choice("attn_mask_type", mask_type, _MASK_TYPES)
    if window is None:
        window = UNBOUNDED, UNBOUNDED
    elif not isinstance(window, tuple | list) or len(window) != 2 or not all(isinstance(n, int) for n in window):
        raise ArgumentTypeError(f"window_size is {window!r}, expected two integers")
    elif min(window) < UNBOUNDED:
        raise ArgumentError(f"window_size is {window!r}, expected (left, right), each -1 or more")
    left, right = window
    if "causal" in mask_type:
        right, bottom_right = 0, is_cached or "bottom_right" in mask_type
    elif (left, right) == (UNBOUNDED, 0):  # what Transformer Engine fills in for a causal type
        right = UNBOUNDED
    kinds = "padding" in mask_type, "causal" in mask_type, mask_type == "arbitrary"
    return Masking(*kinds, left, right, bottom_right is not False)


def check_boolean(mask: Tensor, device: torch.device) -> None:
    check_device("attention_mask", mask, device)
    if mask.dtype != torch.bool:
        raise ArgumentTypeError(f"attention_mask is {mask.dtype}, expected torch.bool, with True where it hides")


def _check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int | None]) -> None:
    """A size of None is checked once the lengths are known."""
    if tensor.ndim != 4 or any(
        n is not None and size not in (1, n) for size, n in zip(tensor.shape, shape, strict=True)
    ):
        expected = ", ".join(["any" if n is None else str(n) for n in shape])
        raise ShapeError(f"{name} has shape {list(tensor.shape)}, expected one that broadcasts to [{expected}]")


def _check_is_causal(mask: Tensor, query: Tensor, has_window: bool) -> None:
    """Megatron-LM and transformers pass a mask beside a causal type, in forms of their own.

    Reading it would cost the fused kernels, and it adds nothing unless it pads on the left.
    """
    rows, tokens = query.shape[:2]
    if mask.numel() == 0 or tokens < 2:
        return
    if mask.ndim == 4 and mask.shape[0] == rows and not has_window:
        sees_first = mask[:, :, -1, 0] != mask[:, :, 0, -1]  # the second is hidden, whichever value says so
    elif mask.shape == (rows, tokens) and not (rows == tokens and mask.dtype == torch.bool):
        sees_first = mask[:, 0] != 0
    else:
        return
    check_holds(sees_first.all(), "attention_mask hides a sequence's first token, expected a mask type with 'padding'")


def with_mask(
    bias: Tensor | None, mask: Mask, masking: Masking, query: Tensor, shape: Sequence[int | None]
) -> Tensor | None:
    """For a type without padding: `bias`, with -Inf where `mask` hides a score."""
    if mask is None and not masking.is_arbitrary:
        return bias
    if not isinstance(mask, Tensor):
        raise ArgumentTypeError(
            f"attention_mask is a {type(mask).__name__}, expected a tensor, or a mask type with 'padding'"
        )
    if masking.is_causal and not (mask.ndim == 4 and mask.shape[2] == 1):
        _check_is_causal(mask, query, masking.left != UNBOUNDED)
        return bias
    check_boolean(mask, query.device)
    mask = mask[(None,) * max(4 - mask.ndim, 0)]
    _check_broadcasts("attention_mask", mask, shape)
    return torch.where(mask, -torch.inf, query.new_zeros(()) if bias is None else bias)


def default_slopes(heads: int, device: torch.device) -> Tensor:
    power = 1 << (heads.bit_length() - 1)
    k = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(k <= power, 2 * k, 2 * (k - power) - 1) * (-4 / power))


def score_terms(
    kind: str, bias: Tensor | None, slopes: Tensor | None, scale: float, query: Tensor, shape: Sequence[int | None]
) -> tuple[Tensor | None, Tensor | None]:
    """The bias on the scaled scores, which have `shape`, and ALiBi's slopes."""
    check_choice("core_attention_bias_type", kind, ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"))
    if (bias is not None) != kind.endswith("scale_bias"):
        came = "None" if bias is None else "given"
        raise ArgumentError(f"core_attention_bias is {came}, but core_attention_bias_type is {kind!r}")
    if slopes is not None and kind != "alibi":
        raise ArgumentError(f"alibi_slopes is given, but core_attention_bias_type is {kind!r}")
    if bias is not None:
        check_device("core_attention_bias", bias, query.device)
        check_floating("attention", "core_attention_bias", bias.dtype)
        _check_broadcasts("core_attention_bias", bias, shape)
        return bias * scale if kind == "pre_scale_bias" else bias, None
    if kind != "alibi":
        return None, None
    heads = query.shape[2]
    if slopes is None:
        return None, default_slopes(heads, query.device)[None]
    check_device("alibi_slopes", slopes, query.device)
    if slopes.ndim not in (1, 2) or slopes.shape[-1] != heads:
        raise ShapeError(f"alibi_slopes has shape {list(slopes.shape)}, expected [{heads}] or [batch, {heads}]")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("alibi_slopes requires a gradient, but slopes are constants: detach it")
    return None, slopes.reshape(-1, heads).float()
