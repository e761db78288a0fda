"""Attention without projections."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from nybble._arguments import check_choice, check_probability, check_size, check_type, refuse_given, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention._attend import attend
from nybble.pytorch.attention._common import LAYOUTS, check_context_group, check_device, check_holds
from nybble.pytorch.attention._masks import (
    Mask,
    Window,
    default_slopes,
    parse_masking,
    score_terms,
    with_mask,
)
from nybble.pytorch.attention._padded import attend_padded
from nybble.pytorch.attention._problem import Problem
from nybble.pytorch.attention._spans import check_indices, packed_spans, row_spans
from nybble.pytorch.attention.inference import InferenceParams
from nybble.pytorch.module.base import Device, TransformerEngineBaseModule, default_device
from nybble.pytorch.support.dtypes import autocast_dtype

Tensor = torch.Tensor

_OWNER = "DotProductAttention"


def _refuse_others(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if not (name in ("qkv_layer", "kv_layer", "qkv_interleave_dim") or name.startswith("score_mod")):
            raise ArgumentTypeError(f"{_OWNER}: unknown argument {name!r}")
        if name == "qkv_interleave_dim":
            refuse_unless(_OWNER, name, value, -3)
        else:
            refuse_given(_OWNER, **{name: value})


def _for_kernels(x: Tensor, layout: str, channels: int) -> Tensor:
    """[rows, tokens, heads, channels], where packed sequences are one row. It is a view if the kernels can read one."""
    if x.shape[-1] != channels:  # no fused kernel on a CPU takes two head sizes
        x = F.pad(x, (0, channels - x.shape[-1]))
    strides = x.stride()
    is_misaligned = (
        x.is_cuda and not torch.compiler.is_compiling() and any(n % 8 for n in (x.storage_offset(), *strides[:-1]))
    )
    if strides[-1] != 1 or 0 in strides or is_misaligned:
        x = x.clone(memory_format=torch.contiguous_format)
    return x if layout == "bshd" else (x.transpose(0, 1) if layout == "sbhd" else x[None])


def _from_kernels(out: Tensor, layout: str, channels: int) -> Tensor:
    """Undoes `_for_kernels`, and merges the heads."""
    if out.shape[-1] != channels:
        out = out[..., :channels]
    return (out if layout == "bshd" else (out.transpose(0, 1) if layout == "sbhd" else out.squeeze(0))).flatten(-2)


def _given_spans(name: str, x: Tensor, is_packed: bool, totals: Tensor | None, starts: Tensor | None) -> Tensor:
    if totals is None:
        raise ArgumentError(f"{_OWNER}: {name} is None, expected the running totals of the lengths")
    if is_packed:
        return packed_spans(name, totals, starts, x.device)
    return row_spans(check_indices(name, totals, x.device, x.shape[0] + 1).diff(), x.shape[1])


def _check_full(name: str, totals: Tensor | None, x: Tensor) -> None:
    if totals is not None:
        is_full = (check_indices(name, totals, x.device, x.shape[0] + 1).diff() == x.shape[1]).all()
        check_holds(is_full, f"{name} has a length other than the tensor's, expected a mask type with 'padding'")


def _with_lengths(
    problem: Problem,
    is_packed: bool,
    totals: tuple[Tensor | None, Tensor | None],
    starts: tuple[Tensor | None, Tensor | None],
) -> Problem:
    """`totals` and `starts` are the `cu_seqlens` and `cu_seqlens_padded` of the queries and of the keys."""
    query_spans = _given_spans("cu_seqlens_q", problem.query, is_packed, totals[0], starts[0])
    if totals[0] is totals[1] and starts[0] is starts[1] and problem.query.shape[1] == problem.key.shape[1]:
        return problem._replace(query_spans=query_spans)
    key_spans = _given_spans("cu_seqlens_kv", problem.key, is_packed, totals[1], starts[1])
    if key_spans.shape != query_spans.shape:
        raise ShapeError(f"cu_seqlens_kv has {key_spans.shape[1]} sequences, expected {query_spans.shape[1]}")
    return problem._replace(query_spans=query_spans, key_spans=key_spans)


class DotProductAttention(TransformerEngineBaseModule):
    """`softmax(q k^T scale + bias) v`, on PyTorch's fused kernels. It is never quantized.

    Memory is linear in the tokens under every mask type, window and option, apart from a mask or bias that you pass.

    Args:
        kv_channels: The size of a head, or those of the keys and of the values.
        num_gqa_groups: The heads of the keys and values. Neighbouring query heads share one.
        qkv_format: "sbhd" (sequence first), "bshd", or "thd" for packed sequences, which needs a padding mask type.
        attn_mask_type: "no_mask", "causal", "causal_bottom_right", "padding", "padding_causal",
            "padding_causal_bottom_right" or "arbitrary". A causal diagonal starts at the top left unless the name says
            otherwise.
        window_size: `(left, right)`: a query sees that many keys on each side of its diagonal, and -1 is all of them.
            Causal types take `right` as 0, and the others take `(-1, 0)` as no window.
        bottom_right_diagonal: For types that are not causal: False starts the diagonal of the window and of ALiBi at
            the top left. By default it ends at each sequence's last query and key.
        tp_group, tp_size: The ranks share out the heads and the groups, and each takes inputs with its own.
        get_rng_state_tracker: Gives an object in whose `fork()` dropout runs, unless `sequence_parallel`.
        layer_number: Where this layer stores in a KV cache, from 1.
        attention_type: "self" or "cross". It is a label: the shapes and masks say all that matters.
        softmax_scale: By default one over the root of the keys' head size.
        softmax_type: "off-by-one" adds 1 to each denominator. "learnable" adds the exponential of the parameter
            `softmax_offset` [heads], which starts at 0 on `device`.
        return_max_logit: Also returns each head's largest unmasked score, with no gradient. That is slower.
    """

    softmax_offset: Tensor | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(name)
        ranks = self._join(tp_group, tp_size, sequence_parallel)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        check_choice("qkv_format", qkv_format, LAYOUTS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        parse_masking(attn_mask_type, window_size, bottom_right_diagonal)
        heads = check_size(_OWNER, "num_attention_heads", num_attention_heads, 1)
        groups = heads if num_gqa_groups is None else check_size(_OWNER, "num_gqa_groups", num_gqa_groups, 1)
        if heads % groups:
            raise ArgumentError(f"{_OWNER}: num_gqa_groups is {groups}, expected a divisor of the {heads} heads")
        sizes = kv_channels if isinstance(kv_channels, tuple | list) and len(kv_channels) == 2 else [kv_channels] * 2
        key_size, value_size = (check_size(_OWNER, "kv_channels", size, 1) for size in sizes)

        self.num_attention_heads = heads
        self.num_gqa_groups = groups
        self.num_attention_heads_per_partition = ranks.share_of(_OWNER, "num_attention_heads", heads)
        self.num_gqa_groups_per_partition = ranks.share_of(_OWNER, "num_gqa_groups", groups)
        self.hidden_size_per_attention_head_k = key_size
        self.hidden_size_per_attention_head_v = value_size
        self.attention_dropout = check_probability("attention_dropout", attention_dropout)
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.get_rng_state_tracker = None if sequence_parallel else get_rng_state_tracker
        self.layer_number = 1 if layer_number is None else check_size(_OWNER, "layer_number", layer_number, 1)
        self.attention_type = attention_type
        self.softmax_scale = key_size**-0.5 if softmax_scale is None else float(softmax_scale)
        self.softmax_type = softmax_type
        self.return_max_logit = return_max_logit
        self.softmax_offset = None
        if softmax_type == "learnable":
            offsets = torch.zeros(
                self.num_attention_heads_per_partition, device=default_device() if device is None else device
            )
            self.softmax_offset = torch.nn.Parameter(offsets)
            self._initial["softmax_offset"] = 0.0
            self._partitions["softmax_offset"] = 0
            self._mark_parameters()

    def _is_shared_out(self) -> bool:
        return self.tp_size > 1

    def _own_slopes(self, device: torch.device) -> Tensor:
        self._ranks.check_known()
        return default_slopes(self.num_attention_heads, device).view(self.tp_size, -1)[self._ranks.rank]

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """Takes None or groups of one rank."""
        check_context_group(_OWNER, cp_group)
        if cp_global_ranks is not None:
            refuse_unless(_OWNER, "the length of cp_global_ranks", max(len(cp_global_ranks), 1), 1)

    def _operands(self, layout: str, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        check_type("query_layer", query, Tensor)
        key_size, value_size = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        dtype = autocast_dtype(query)
        operands = []
        for name, x, last_sizes in (
            ("query_layer", query, (self.num_attention_heads_per_partition, key_size)),
            ("key_layer", key, (self.num_gqa_groups_per_partition, key_size)),
            ("value_layer", value, (self.num_gqa_groups_per_partition, value_size)),
        ):
            check_device(name, x, query.device)
            if x.ndim != len(layout) or x.shape[-2:] != last_sizes:
                raise ShapeError(f"{name} has shape {list(x.shape)}, expected {layout!r} ending in {list(last_sizes)}")
            if not x.is_floating_point() or (dtype is None and x.dtype != query.dtype):
                raise ArgumentTypeError(f"{name} is {x.dtype}, expected one floating-point type for all three inputs")
            operands.append(_for_kernels(x if dtype is None else x.to(dtype), layout, max(key_size, value_size)))
        if operands[1].shape != operands[2].shape or operands[0].shape[0] != operands[1].shape[0]:
            shapes = [list(x.shape) for x in (query, key, value)]
            raise ShapeError(f"the inputs have shapes {shapes}, expected one batch size and a value for each key")
        return operands

    def _sinks(self, query: Tensor) -> Tensor | None:
        if self.softmax_offset is not None:
            check_device("softmax_offset", self.softmax_offset, query.device)
        return query.new_zeros(query.shape[2]) if self.softmax_type == "off-by-one" else self.softmax_offset

    def _with_cache(self, problem: Problem, cache: InferenceParams, is_packed: bool, starts: Tensor | None) -> Problem:
        check_type("inference_params", cache, InferenceParams)
        cache._check_layer(problem.key, (self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v))
        key, value, query_spans, key_spans = cache._append(
            self.layer_number, problem.key, problem.value, is_packed, starts
        )
        longest = max(problem.query.shape[1], key.shape[1])
        return problem._replace(
            key=key, value=value, query_spans=query_spans, key_spans=key_spans, longest=longest, is_cached=True
        )

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        **unsupported: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The output has the layout of the queries, with its heads merged. None means the constructor's value.

        Padding, and any query that sees no key, gives zeros. Diagonals and windows count real tokens only.

        Args:
            attention_mask: Boolean, with True where it **hides**. A padding type takes [batch, 1, 1, tokens], padded on
                either side, or a (query, key) pair of those. "arbitrary" and "no_mask" take one that broadcasts to
                [batch, heads, queries, keys]. A causal type reads one of [batch, 1, 1, keys], and takes any other to
                be its own mask, unless that pads on the left, which is an error.
            cu_seqlens_q, cu_seqlens_kv: For a padding type, running totals of the real lengths, [batch + 1], in place
                of the mask.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: Where packed sequences start, if they have gaps between them.
            max_seqlen_q, max_seqlen_kv: Upper bounds on packed lengths. With both, a GPU need not be waited for.
            core_attention_bias_type: "no_bias"; "pre_scale_bias" or "post_scale_bias", which add
                `core_attention_bias`; or "alibi", which subtracts a slope times the distance from the diagonal.
            core_attention_bias: Broadcasts to [batch, heads, queries, keys], and may need a gradient.
            alibi_slopes: [heads] or [batch, heads]. By default those of the ALiBi paper.
            checkpoint_core_attention, fast_zero_fill, pad_between_seqs, num_splits: Hints that do nothing.
            unsupported: `score_mod*`, `qkv_layer`, `kv_layer` and `qkv_interleave_dim` take only their defaults.
        """
        refuse_unless(_OWNER, "fp8_output", bool(fp8_output), False)
        refuse_unless(_OWNER, "bf16_backward", bool(bf16_backward), False)
        _refuse_others(unsupported)
        layout = self.qkv_format if qkv_format is None else qkv_format
        check_choice("qkv_format", layout, LAYOUTS)
        is_packed, is_cached = layout == "thd", inference_params is not None
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        masking = parse_masking(
            mask_type,
            self.window_size if window_size is None else window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
            is_cached,
        )
        if (is_packed or is_cached) and not masking.is_padded:
            needs = "inference_params" if is_cached else "qkv_format 'thd'"
            raise ArgumentError(f"{_OWNER}: attn_mask_type is {mask_type!r}, but {needs} needs a padding type")

        query, key, value = self._operands(layout, query_layer, key_layer, value_layer)
        rows, queries, heads, _ = query.shape
        scores = (None, heads, None, None) if is_packed or is_cached else (rows, heads, queries, key.shape[1])
        scale = self.softmax_scale
        if self.tp_size > 1 and core_attention_bias_type == "alibi" and alibi_slopes is None:
            alibi_slopes = self._own_slopes(query.device)
        bias, slopes = score_terms(core_attention_bias_type, core_attention_bias, alibi_slopes, scale, query, scores)
        if not masking.is_padded:
            bias = with_mask(bias, attention_mask, masking, query, scores)
            _check_full("cu_seqlens_q", cu_seqlens_q, query)
            _check_full("cu_seqlens_kv", cu_seqlens_kv, key)
        longest = max(queries, key.shape[1])
        if is_packed:
            longest = 0 if max_seqlen_q is None or max_seqlen_kv is None else max(int(max_seqlen_q), int(max_seqlen_kv))
        dropout = self.attention_dropout if self.training else 0.0
        problem = Problem(
            query,
            key,
            value,
            bias,
            self._sinks(query),
            slopes,
            left=masking.left,
            right=masking.right,
            bottom_right=masking.bottom_right,
            scale=scale,
            dropout=dropout,
            longest=longest,
            needs_max_logit=self.return_max_logit,
        )

        if inference_params is not None:
            problem = self._with_cache(problem, inference_params, is_packed, cu_seqlens_q_padded)
        elif is_packed or (masking.is_padded and (cu_seqlens_q is not None or cu_seqlens_kv is not None)):
            totals, starts = (cu_seqlens_q, cu_seqlens_kv), (cu_seqlens_q_padded, cu_seqlens_kv_padded)
            problem = _with_lengths(problem, is_packed, totals, starts)
        reads_mask = masking.is_padded and not is_cached and problem.query_spans is None
        with self._forked_random_state() if dropout else contextlib.nullcontext():
            out, max_logit = attend_padded(problem, attention_mask) if reads_mask else attend(problem)

        out = _from_kernels(out, layout, self.hidden_size_per_attention_head_v)
        return out if max_logit is None else (out, max_logit.to(out.dtype))

    def extra_repr(self) -> str:
        return f"num_attention_heads={self.num_attention_heads}, attn_mask_type={self.attn_mask_type!r}"
