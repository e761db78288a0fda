"""Attention with its projections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nybble._arguments import check_choice, check_size, check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.attention._common import CompositeLayer, check_hints
from nybble.pytorch.attention._masks import Mask, Window
from nybble.pytorch.attention._rotation import angle_table, split_and_rotate
from nybble.pytorch.attention._spans import packed_spans, token_positions
from nybble.pytorch.attention.dot_product import DotProductAttention
from nybble.pytorch.attention.inference import InferenceParams
from nybble.pytorch.module.base import Device, InitMethod
from nybble.pytorch.module.layernorm_linear import LayerNormLinear
from nybble.pytorch.module.linear import Linear
from nybble.pytorch.module.norms import LayerNorm, RMSNorm
from nybble.pytorch.ops.norms import L2Normalization
from nybble.pytorch.parallel.split import Ranks

Tensor = torch.Tensor
Angles = Tensor | Sequence[Tensor] | None

NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}

_OWNER = "MultiheadAttention"


def _head_norms(
    kind: str | None, size: int, eps: float, params_dtype: torch.dtype | None, device: Device, is_shared: bool
) -> Sequence[torch.nn.Module | None]:
    """Ranks that share out the heads each get a part of the gradients, as under sequence parallelism."""
    check_choice("qk_norm_type", kind, (None, "L2Normalization", *NORMS))
    if kind is None:
        return None, None
    if kind == "L2Normalization":
        return [L2Normalization(eps=eps)] * 2
    return [NORMS[kind](size, eps, is_shared or None, params_dtype, device=device) for _ in range(2)]


def _angle_pair(rotary_pos_emb: Angles) -> list[Tensor]:
    """For the queries and the keys, or empty."""
    if not isinstance(rotary_pos_emb, tuple | list):
        return [] if rotary_pos_emb is None else [rotary_pos_emb] * 2  # type: ignore[list-item]
    if len(rotary_pos_emb) != 2:
        raise ArgumentError(f"rotary_pos_emb has {len(rotary_pos_emb)} entries, expected angles or a (query, key) pair")
    return list(rotary_pos_emb)


class MultiheadAttention(CompositeLayer):
    """An optional norm, the projection to queries, keys and values, `DotProductAttention`, and an output projection.

    Results come in the order output, bias, norm output; a lone output is no tuple. The arguments that are not listed
    are those of `DotProductAttention` and `LayerNormLinear`.

    Args:
        kv_channels: The size of a head, by default `hidden_size // num_attention_heads`.
        output_layer_init_method: Fills the weight of `proj`, as `init_method` does the others.
        input_layernorm: Normalises the input first. The projection is then `layernorm_qkv` and not `qkv`, or in cross
            attention `layernorm_query` and not `query_layer`.
        attention_type: "self", or "cross", whose child `key_value` projects `encoder_output`, unnormalised.
        fuse_qkv_params: Keeps one `weight` and `bias` in place of `query_weight`, `key_weight` and so on. It is faster,
            since the parts need not be joined at each call.
        qkv_weight_interleaved: With `fuse_qkv_params`, the rows hold each group's query heads, key head and value head
            in turn. Otherwise they are all queries, all keys, all values.
        rotary_pos_interleaved: The `interleaved` of `apply_rotary_pos_emb`.
        qk_norm_type: "RMSNorm", "LayerNorm" or "L2Normalization" over each head of the queries and keys: the children
            `q_norm` and `k_norm`. They follow the rotary embedding, unless `qk_norm_before_rope`.
        set_parallel_mode: The ranks of `tp_group` share out the heads and the groups. Each one's projection to queries,
            keys and values is laid out as that of a layer with only its heads. Sum the gradients of `q_norm` and
            `k_norm` over the ranks: they have the attribute `sequence_parallel`.
        seq_length, micro_batch_size, hints: These and `ub_*` change no result, and do nothing.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        **hints: Any,
    ) -> None:
        super().__init__()
        check_hints(_OWNER, hints)
        check_choice("normalization", normalization, NORMS)
        heads = check_size(_OWNER, "num_attention_heads", num_attention_heads, 1)
        self.hidden_size = check_size(_OWNER, "hidden_size", hidden_size, 1)
        channels = check_size(_OWNER, "kv_channels", kv_channels or hidden_size // heads, 1)
        ranks = Ranks.of(_OWNER, tp_group, tp_size)
        parallel: dict[str, Any] = {"tp_group": tp_group, "tp_size": tp_size, "sequence_parallel": sequence_parallel}
        if not set_parallel_mode:
            parallel = {}
        core_attention = DotProductAttention(
            heads,
            channels,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            get_rng_state_tracker=get_rng_state_tracker,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            device=device,
            **parallel,
        )
        self.name = name
        self.num_attention_heads = heads
        self.num_gqa_groups = core_attention.num_gqa_groups
        self.hidden_size_per_attention_head = channels
        self.hidden_size_q = heads * channels
        self.hidden_size_kv = self.num_gqa_groups * channels
        self.layer_number = core_attention.layer_number
        self.tp_size = ranks.size
        self.set_parallel_mode = set_parallel_mode
        self.attention_type = attention_type
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.qkv_format = qkv_format
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope

        # In Transformer Engine's order, which fixes that of the parameters and of their random values.
        self.q_norm, self.k_norm = _head_norms(
            qk_norm_type, channels, qk_norm_eps, params_dtype, device, core_attention.tp_size > 1
        )
        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
            **parallel,
        }
        first_mode, last_mode = ("column", "row") if set_parallel_mode else (None, None)
        norm = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }
        self._add_input_projections(
            fuse_qkv_params, norm, shared | {"init_method": init_method, "parallel_mode": first_mode}
        )
        self.core_attention = core_attention
        self.proj = Linear(
            self.hidden_size_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode=last_mode,
            **shared,
        )

    def _add_input_projections(self, is_fused: bool, norm: dict[str, Any], options: dict[str, Any]) -> None:
        def projection(parts: dict[str, int], is_split: bool, has_norm: bool) -> torch.nn.Module:
            kind, extra = (LayerNormLinear, norm) if has_norm else (Linear, {})
            split = parts if is_split else None
            layer = kind(self.hidden_size, sum(parts.values()), parameters_split=split, **extra, **options)
            if not (is_split or self.qkv_weight_interleaved):
                layer._sections = {name: [n // layer.tp_size for n in parts.values()] for name in layer._partitions}
            return layer

        query, key_value = {"query": self.hidden_size_q}, {"key": self.hidden_size_kv, "value": self.hidden_size_kv}
        has_norm = self.input_layernorm
        if self.attention_type == "self":
            self._first_child = "layernorm_qkv" if has_norm else "qkv"
            self.add_module(self._first_child, projection(query | key_value, not is_fused, has_norm))
        else:
            self._first_child = "layernorm_query" if has_norm else "query_layer"
            self.add_module(self._first_child, projection(query, has_norm and not is_fused, has_norm))
            self.key_value = projection(key_value, not is_fused, False)

    def _check_input(self, name: str, x: Tensor | None) -> Tensor:
        check_type(name, x, Tensor)
        assert x is not None
        if x.ndim != len(self.qkv_format) - 1 or x.shape[-1] != self.hidden_size:
            expected = ", ".join([*self.qkv_format[:-2], str(self.hidden_size)])
            raise ShapeError(f"{name} has shape {list(x.shape)}, expected [{expected}]")
        return x

    def _positions(
        self, x: Tensor, name: str, totals: Tensor | None, starts: Tensor | None, cache: InferenceParams | None
    ) -> Tensor | None:
        """Of the tokens of `x`, for rotary embeddings. None if each is its index along the sequence."""
        layout = self.qkv_format
        if cache is not None:
            check_type("inference_params", cache, InferenceParams)
            rows, tokens = (1, x.shape[0]) if layout == "thd" else (x.shape[layout.index(axis)] for axis in "bs")
            positions = cache._placement(rows, tokens, layout == "thd", starts).positions
            return positions.T if layout == "sbhd" else positions
        if layout != "thd":
            return None
        if totals is None:
            raise ArgumentError(f"{_OWNER}: {name} is None, but qkv_format 'thd' needs it")
        return token_positions(packed_spans(name, totals, starts, x.device), x.shape[0])

    def _heads(
        self,
        projected: Tensor,
        heads: list[int],
        norms: list[torch.nn.Module | None],
        freqs: list[Tensor],
        positions: Tensor | None,
    ) -> list[Tensor]:
        """Splits `projected` into parts of so many `heads`. Each of the first parts has a norm or None, and angles."""
        layout, channels = self.qkv_format, self.hidden_size_per_attention_head
        groups = (
            self.core_attention.num_gqa_groups_per_partition if self.qkv_weight_interleaved and len(heads) > 1 else 1
        )
        heads = [count // groups for count in heads]
        tokens = (projected.shape[0], 1) if layout == "thd" else projected.shape[:2]
        fused = projected.reshape(*tokens, groups, sum(heads), channels)
        length = tokens[layout == "bshd"] if positions is None else 0
        angles = [angle_table("rotary_pos_emb", table, fused, length) for table in freqs]
        how = positions, layout != "bshd", self.rotary_pos_interleaved

        turns_last = self.qk_norm_before_rope and norms[0] is not None
        parts = split_and_rotate(fused, heads, [] if turns_last else angles, *how)
        for index, norm in enumerate(norms):
            if norm is not None:
                parts[index] = norm(parts[index])
        for index, table in enumerate(angles if turns_last else []):
            [parts[index]] = split_and_rotate(parts[index].unsqueeze(2), [parts[index].shape[2]], [table], *how)
        return [part.squeeze(1) for part in parts] if layout == "thd" else parts

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """The arguments that are not listed are those of `DotProductAttention.forward` and `Linear.forward`.

        Args:
            hidden_states: [s, b, hidden_size], [b, s, hidden_size] or [t, hidden_size], by `qkv_format`.
            encoder_output: What cross attention takes its keys and values from, in the same layout.
            inference_params: Self attention caches in it. Cross attention takes only its queries' positions from it.
            rotary_pos_emb: Angles from `RotaryPositionEmbedding`, or a (query, key) pair of them; not (cos, sin).
            cu_seqlens_kv: In self attention, the keys have the queries' lengths unless this is given.
        """
        is_cross = self.attention_type == "cross"
        if not is_cross and encoder_output is not None:
            raise ArgumentError(f"{_OWNER}: encoder_output is given, but attention_type is 'self'")
        if not is_cross and cu_seqlens_kv is None:
            cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv = cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q
        x = self._check_input("hidden_states", hidden_states)
        freqs = _angle_pair(rotary_pos_emb)

        projected = getattr(self, self._first_child)(x, is_first_microbatch)
        projected, *normalized = projected if self.return_layernorm_output else [projected]
        where = None
        if freqs:
            where = self._positions(projected, "cu_seqlens_q", cu_seqlens_q, cu_seqlens_q_padded, inference_params)
        core = self.core_attention
        heads, groups = core.num_attention_heads_per_partition, core.num_gqa_groups_per_partition
        if is_cross:
            [query] = self._heads(projected, [heads], [self.q_norm], freqs[:1], where)
            x = self._check_input("encoder_output", encoder_output)
            projected = self.key_value(x, is_first_microbatch)
            if freqs:
                where = self._positions(projected, "cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_kv_padded, None)
            key, value = self._heads(projected, [groups, groups], [self.k_norm], freqs[1:], where)
        else:
            query, key, value = self._heads(
                projected, [heads, groups, groups], [self.q_norm, self.k_norm], freqs, where
            )
        del projected  # its memory can serve the attention

        context = core(
            query,
            key,
            value,
            attention_mask,
            self.qkv_format,
            cu_seqlens_q,
            cu_seqlens_kv,
            cu_seqlens_q_padded,
            cu_seqlens_kv_padded,
            max_seqlen_q,
            max_seqlen_kv,
            self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            self.window_size if window_size is None else window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=None if is_cross else inference_params,
        )
        output = self.proj(context, is_first_microbatch)
        results = (*(output if self.return_bias else [output]), *normalized)
        return results if len(results) > 1 else results[0]
