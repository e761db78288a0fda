"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nybble._arguments import check_choice, check_size, check_type, dtype_name, refuse_unless
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.attention._common import LAYOUTS
from nybble.pytorch.attention._rotation import angle_table, split_and_rotate
from nybble.pytorch.attention._spans import check_indices, packed_spans, token_positions
from nybble.pytorch.module.base import default_device

Tensor = torch.Tensor

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the angles that `apply_rotary_pos_emb` and the layers' `rotary_pos_emb` take.

    The buffer `inv_freq[k]` is `rotary_base ** (-2k / r)`; overwrite it for a scaled variant. It stays in float32 when
    the module is cast, since rounding it would turn far positions by whole radians.

    Args:
        dim: The size of a head.
        rotary_percent: The share of its channels that turn: r is `int(dim * rotary_percent)`.
        seq_len_interpolation_factor, pretrained_max_position_embeddings: If both are set, positions are divided by
            the factor, or by `max_seq_len / pretrained_max_position_embeddings` if that is larger.
        interleaved: Pairs are neighbouring channels, and not channel k of each half.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= rotary_percent <= 1:
            raise ArgumentError(f"RotaryPositionEmbedding: rotary_percent is {rotary_percent}, expected 0 to 1")
        if not rotary_base > 0:
            raise ArgumentError(f"RotaryPositionEmbedding: rotary_base is {rotary_base}, expected more than 0")
        self.rotated_channels = int(check_size("RotaryPositionEmbedding", "dim", dim, 1) * rotary_percent)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.register_buffer("inv_freq", self._frequencies(default_device()))

    def _frequencies(self, device: torch.device) -> Tensor:
        exponents = torch.arange(0, self.rotated_channels, 2, dtype=torch.float32, device=device)
        return 1.0 / self.rotary_base ** (exponents / self.rotated_channels)

    def reset_parameters(self) -> None:
        """Fills `inv_freq` anew, first creating it if it is on the meta device."""
        self.inv_freq = self._frequencies(default_device() if self.inv_freq.is_meta else self.inv_freq.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> RotaryPositionEmbedding:
        before = self.inv_freq
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.inv_freq.dtype != before.dtype:
            self.inv_freq = before.to(self.inv_freq.device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The float32 angles [max_seq_len, 1, 1, r] of the positions from `offset` on."""
        if max_seq_len < 0:
            raise ArgumentError(f"RotaryPositionEmbedding: max_seq_len is {max_seq_len}, expected 0 or more")
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained is not None:
            positions = positions * (1 / max(factor, max_seq_len / pretrained))
        angles = positions[:, None, None, None] * self.inv_freq.float()
        return angles.repeat_interleave(2, -1) if self.interleaved else torch.cat([angles, angles], -1)


def _positions(t: Tensor, layout: str, start_positions: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """None if each token's position is its index along the sequence."""
    if layout == "thd":
        if cu_seqlens is None:
            raise ArgumentError("cu_seqlens is None, but tensor_format 'thd' needs it")
        spans = packed_spans("cu_seqlens", cu_seqlens, None, t.device)
        return token_positions(spans, t.shape[0], _first_positions(start_positions, spans.shape[1], t.device))
    length, batch = t.shape[:2] if layout == "sbhd" else (t.shape[1], t.shape[0])
    first = _first_positions(start_positions, batch, t.device)
    if first is None:
        return None
    indices = torch.arange(length, dtype=torch.int32, device=t.device)
    return indices[:, None] + first if layout == "sbhd" else indices + first[:, None]


def _first_positions(start_positions: Tensor | None, sequences: int, device: torch.device) -> Tensor | None:
    if start_positions is None:
        return None
    check_type("start_positions", start_positions, Tensor)
    # A KV cache keeps an entry for as many sequences as it could hold.
    used = start_positions[:sequences] if start_positions.ndim == 1 else start_positions
    first = check_indices("start_positions", used, device, sequences)
    return torch.where(first < 0, 2**30, first)  # out of range, where -1 would mean padding


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Turns each pair of channels (u, v) of `t` into (u cos - v sin, v cos + u sin), computing in float32.

    A position outside `freqs` raises. On a GPU, where checking `start_positions` or `cu_seqlens` would wait for the
    device, that token comes out as NaN instead.

    Args:
        t: Queries or keys, with any strides.
        freqs: Angles [positions, 1, 1, r], in every layout. Channels past r pass through. It gets no gradient.
        tensor_format: "sbhd", "bshd", or "thd" for packed sequences.
        start_positions: The position of each sequence's first token.
        interleaved: Pairs are channels (2k, 2k + 1), and not (k, k + r/2).
        fused: A hint that does nothing: there is only the fused kernel.
        cu_seqlens: For "thd", where each sequence starts, and then where the last ends. Later tokens pass through.
    """
    refuse_unless("apply_rotary_pos_emb", "cp_size", cp_size, 1)
    refuse_unless("apply_rotary_pos_emb", "cp_rank", cp_rank, 0)
    check_choice("tensor_format", tensor_format, LAYOUTS)
    check_type("t", t, Tensor)
    dtype_name("t", t.dtype)
    if t.ndim != len(tensor_format):
        raise ShapeError(f"t has shape {list(t.shape)}, expected the {len(tensor_format)} dimensions {tensor_format!r}")
    packed = tensor_format == "thd"
    angles = angle_table("freqs", freqs, t, 0 if packed else t.shape[tensor_format.index("s")])
    positions = _positions(t, tensor_format, start_positions, cu_seqlens)
    grouped = t[:, None, None] if packed else t.unsqueeze(2)
    [turned] = split_and_rotate(grouped, [t.shape[-2]], [angles], positions, tensor_format != "bshd", interleaved)
    return turned.squeeze(1) if packed else turned
