"""The KV cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from nybble._arguments import check_choice, check_size, check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention._common import LAYOUTS, check_device
from nybble.pytorch.attention._spans import check_indices, row_spans, token_positions
from nybble.pytorch.module.base import Device, default_device
from nybble.pytorch.support.dtypes import check_floating

Tensor = torch.Tensor

__all__ = ["InferenceParams"]


class _Placement(NamedTuple):
    """Where a step's tokens are in the input, and where they go."""

    query_spans: Tensor
    key_spans: Tensor
    positions: Tensor  # [rows, tokens]; -1 for padding
    destinations: Tensor  # of each token, counted through the cache row by row


class InferenceParams:
    """The keys and values of the sequences being decoded, for every layer of a model.

    Call `pre_step` before each forward pass, and pass this object to layers with a padding mask type. Each stores
    under its `layer_number`, starts rotary embeddings at the cached length, and aligns a causal diagonal with the
    newest key. Row i of the input holds the new tokens of the step's sequence i, from its start. The lengths come from
    the step, and not from `attention_mask` or `cu_seqlens_q`. There is no backward pass.

    A sequence keeps its place in the cache for life, so a step writes only its new tokens and copies nothing.

    Args:
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens in one of them.
        dtype: That of the layers' keys and values.
        head_dim_v: By default `head_dim_k`. Keys and values are both stored at the larger size.
        is_paged, total_num_pages, page_size, max_ctx_len, qkv_format: Hints that do nothing. A layer knows its layout.
        device: By default CUDA if there is a GPU.

    Attributes:
        sequences: The length of each sequence by its id, the current step included.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
        *,
        device: Device = None,
    ) -> None:
        owner = "InferenceParams"
        refuse_unless(owner, "custom_cache_manager", custom_cache_manager, None)
        check_choice("qkv_format", qkv_format, LAYOUTS)
        check_floating(owner, "dtype", dtype)
        self.max_batch_size = check_size(owner, "max_batch_size", max_batch_size, 1)
        self.max_sequence_length = check_size(owner, "max_sequence_length", max_sequence_length, 1)
        self.num_heads_kv = check_size(owner, "num_heads_kv", num_heads_kv, 1)
        self.head_dim_k = check_size(owner, "head_dim_k", head_dim_k, 1)
        self.head_dim_v = self.head_dim_k if head_dim_v is None else check_size(owner, "head_dim_v", head_dim_v, 1)
        self.dtype = dtype
        self.is_paged = is_paged
        self.max_ctx_len = max_ctx_len
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        # For each sequence of the step: its row of the cache, the tokens that it had, and its new ones. It is updated
        # in place, so that compiled and captured graphs follow.
        with torch.inference_mode(False):
            device = default_device() if device is None else device
            self._table = torch.zeros(3, self.max_batch_size, dtype=torch.int32, device=device)
        self.reset()

    def __repr__(self) -> str:
        sizes = "max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "dtype", "head_dim_v"
        return f"InferenceParams({', '.join(f'{name}={getattr(self, name)}' for name in sizes)})"

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()
        self._rows: dict[Hashable, int] = {}
        self.pre_step({})

    def allocate_memory(self, layer_number: int) -> None:
        """Makes room for that layer, unless there is some. A layer does so itself on its first step."""
        if layer_number in self._layers:
            return
        # Heads come first, so that each one's keys are contiguous. The last token of a row is where padding is written.
        width = max(self.head_dim_k, self.head_dim_v)
        shape = self.num_heads_kv, self.max_batch_size * (self.max_sequence_length + 1), width
        with torch.inference_mode(False):
            self._layers[layer_number] = (
                self._table.new_zeros(shape, dtype=self.dtype),
                self._table.new_zeros(shape, dtype=self.dtype),
            )

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Starts a step, given the number of new tokens of each sequence by its id, in the order of the input.

        A new id starts a sequence, and a sequence that is left out is dropped.
        """
        check_type("step_dict", step_dict, Mapping)
        if len(step_dict) > self.max_batch_size:
            raise ArgumentError(
                f"step_dict has {len(step_dict)} sequences, but max_batch_size is {self.max_batch_size}"
            )
        counts = [check_size("pre_step", f"step_dict[{name!r}]", count) for name, count in step_dict.items()]
        cached = [self.sequences.get(name, 0) for name in step_dict]
        lengths = OrderedDict(zip(step_dict, map(int.__add__, cached, counts), strict=True))
        for name, length in lengths.items():
            if length > self.max_sequence_length:
                raise ArgumentError(
                    f"step_dict takes sequence {name!r} to {length} tokens, but max_sequence_length is "
                    f"{self.max_sequence_length}"
                )
        kept = {name: row for name, row in self._rows.items() if name in step_dict}
        free = iter(sorted(set(range(self.max_batch_size)) - set(kept.values())))
        self._rows = {name: kept[name] if name in kept else next(free) for name in step_dict}
        self.sequences = lengths
        self.batch_size = len(step_dict)

        rows = list(self._rows.values())
        unused = [0] * (self.max_batch_size - len(rows))
        self._table.copy_(torch.tensor([rows + unused, cached + unused, counts + unused], device="cpu"))
        self._counts = counts
        self._placements: dict[tuple[int, int, bool], _Placement] = {}
        self._block: tuple[slice, slice] | None = None  # of the cache, if the new tokens fill one
        if len(set(zip(cached, counts, strict=True))) == 1 and rows == list(range(rows[0], rows[-1] + 1)):
            self._block = slice(rows[0], rows[-1] + 1), slice(cached[0], cached[0] + counts[0])

    def get_seqlens_pre_step(self) -> Tensor:
        """The tokens that each sequence had before this step: int32 [max_batch_size], and 0 past the last."""
        return self._table[1]

    @property
    def cu_seqlens_q(self) -> Tensor:
        """Running totals of this step's new tokens: int32 [max_batch_size + 1]."""
        return F.pad(self._table[2].cumsum(0, dtype=torch.int32), (1, 0))

    @property
    def cu_seqlens_kv(self) -> Tensor:
        """Running totals of the sequences' lengths, this step included."""
        return F.pad(self._table[1:].sum(0).cumsum(0, dtype=torch.int32), (1, 0))

    def _is_replayable(self) -> bool:
        """Whether this call may run again for a later step, and so cannot use what only the host knows."""
        return torch.compiler.is_compiling() or (self._table.is_cuda and torch.cuda.is_current_stream_capturing())

    def _placement(self, rows: int, tokens: int, is_packed: bool, starts: Tensor | None) -> _Placement:
        """For an input of [rows, tokens]. A packed one is a single row, which may have gaps before `starts`."""
        if self._is_replayable():
            return self._place(rows, tokens, is_packed, starts)
        counts = self._counts
        if not counts:
            raise ArgumentError("inference_params has no sequences: call its pre_step before each forward pass")
        sequences = rows if not is_packed else (len(counts) if starts is None else len(starts) - 1)
        if sequences < len(counts) or tokens < (sum(counts) if is_packed else max(counts)):
            raise ShapeError(f"the input has {rows} x {tokens} tokens, too few for the step's lengths {counts}")
        if is_packed and starts is not None:
            return self._place(rows, tokens, is_packed, starts)
        if (rows, tokens, is_packed) not in self._placements:
            self._placements[rows, tokens, is_packed] = self._place(rows, tokens, is_packed, None)
        return self._placements[rows, tokens, is_packed]

    def _place(self, rows: int, tokens: int, is_packed: bool, starts: Tensor | None) -> _Placement:
        if is_packed and starts is not None:
            starts = check_indices("cu_seqlens_q_padded", starts, self._table.device)[:-1]
        sequences = rows if not is_packed else (self.max_batch_size if starts is None else starts.shape[0])
        if sequences > self.max_batch_size:
            raise ShapeError(f"the input has {sequences} sequences, but max_batch_size is {self.max_batch_size}")
        cache_rows, cached, counts = self._table[:, :sequences]
        if is_packed:
            spans = torch.stack([counts.cumsum(0, dtype=torch.int32) - counts if starts is None else starts, counts])
        else:
            spans = row_spans(counts, tokens)
        firsts = cache_rows * (self.max_sequence_length + 1)
        destinations = token_positions(spans, rows * tokens, firsts + cached)
        is_padding = destinations < 0
        positions = torch.where(is_padding, -1, destinations % (self.max_sequence_length + 1)).view(rows, tokens)
        destinations = torch.where(is_padding, self.max_sequence_length, destinations).long()
        return _Placement(spans, torch.stack([firsts, cached + counts]), positions, destinations)

    def _check_layer(self, key: Tensor, head_sizes: tuple[int, int]) -> None:
        check_device("inference_params", self._table, key.device)
        if key.dtype != self.dtype:
            raise ArgumentTypeError(f"inference_params has dtype {self.dtype}, but the layer's keys are {key.dtype}")
        stored, given = (self.num_heads_kv, self.head_dim_k, self.head_dim_v), (key.shape[2], *head_sizes)
        if stored != given:
            raise ShapeError(f"inference_params has (num_heads_kv, head_dim_k, head_dim_v) {stored}, expected {given}")

    def _append(
        self, layer_number: int, key: Tensor, value: Tensor, is_packed: bool, starts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Stores [rows, tokens, heads, channels]. Returns views of the cache, and the spans of queries and keys."""
        self.allocate_memory(layer_number)
        stores = self._layers[layer_number]
        keys, values = (store.transpose(0, 1).unflatten(0, (self.max_batch_size, -1)) for store in stores)
        if not is_packed and not self._is_replayable() and self._block is not None:
            rows, tokens = self._block
            if key.shape[:2] == (rows.stop - rows.start, tokens.stop - tokens.start):
                keys, values = keys[rows, : tokens.stop], values[rows, : tokens.stop]
                keys[:, tokens], values[:, tokens] = key.detach(), value.detach()
                return keys, values, None, None
        placement = self._placement(key.shape[0], key.shape[1], is_packed, starts)
        for store, new in zip(stores, (key, value), strict=True):
            store.index_copy_(1, placement.destinations, new.detach().flatten(0, 1).transpose(0, 1))
        return keys, values, placement.query_spans, placement.key_spans
