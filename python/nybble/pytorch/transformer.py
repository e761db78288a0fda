"""A whole transformer block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from nybble._arguments import check_choice, check_probability, check_type
from nybble.errors import ArgumentError
from nybble.jit.tracing import Function
from nybble.pytorch.attention import InferenceParams, MultiheadAttention
from nybble.pytorch.attention._common import CompositeLayer, check_hints, dropout_mask
from nybble.pytorch.attention._masks import Mask, Window
from nybble.pytorch.attention.multi_head import NORMS, Angles
from nybble.pytorch.module.base import Device, InitMethod
from nybble.pytorch.module.layernorm_mlp import LayerNormMLP
from nybble.pytorch.parallel.split import Ranks
from nybble.pytorch.support.dtypes import autocast_dtype

Tensor = torch.Tensor

_OWNER = "TransformerLayer"


def _dropout(x: Tensor, probability: float) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, probability)
    keep, factor = dropout_mask(x, probability)
    return (x * keep.view(torch.uint8)).mul_(factor)  # PyTorch converts bytes faster than booleans


class TransformerLayer(CompositeLayer):
    """`self_attention`, in a decoder `inter_attention`, and `layernorm_mlp`. Each step is `x + dropout(child(x))`.

    The arguments that are not listed are those of `MultiheadAttention` and `LayerNormMLP`.

    Args:
        hidden_dropout: On the output of each child, its bias included.
        self_attn_mask_type, window_size, bottom_right_diagonal: The masking of self attention.
        enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: That of cross attention.
        apply_residual_connection_post_layernorm: Each residual is the output of the child's norm, not its input.
        output_layernorm: Self attention has no norm, and a child `layernorm` ends the block.
        parallel_attention_mlp: `x + dropout(attention(x) + mlp(x))`. It excludes the two options above, and decoders.
        layer_type: "decoder" adds cross attention. A GPT block is an "encoder" with a causal mask.
        drop_path_rate: How often self attention or the MLP is dropped for a whole index of dimension 0.
        attn_input_format: "sbhd" (sequence first), "bshd", or "thd" for packed sequences.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        *,
        bias: bool = True,
        activation: str | Function = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        **hints: Any,
    ) -> None:
        super().__init__()
        check_hints(_OWNER, hints)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        is_post_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (is_post_norm or output_layernorm or layer_type == "decoder"):
            raise ArgumentError(
                f"{_OWNER}: parallel_attention_mlp excludes apply_residual_connection_post_layernorm, output_layernorm "
                "and layer_type 'decoder'"
            )
        self.name = name
        self.layer_number = layer_number
        self.layer_type = layer_type
        self.tp_size = Ranks.of(_OWNER, tp_group, tp_size).size
        self.sequence_parallel = sequence_parallel and set_parallel_mode and self.tp_size > 1
        self.attn_input_format = attn_input_format
        self.self_attn_mask_type = self_attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.hidden_dropout = check_probability("hidden_dropout", hidden_dropout)
        self.drop_path_rate = check_probability("drop_path_rate", drop_path_rate)
        self.apply_residual_connection_post_layernorm = is_post_norm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp

        # No child returns its bias: a product adds it for free.
        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype,
            "return_layernorm_output": is_post_norm,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "normalization": normalization,
            "device": device,
        }

        def attention(kind: str, mask_type: str, window: Window, bottom_right: bool | None) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size,
                num_attention_heads,
                kv_channels,
                attention_dropout,
                layernorm_epsilon,
                layer_number=layer_number,
                attn_mask_type=mask_type,
                window_size=window,
                bottom_right_diagonal=bottom_right,
                num_gqa_groups=num_gqa_groups,
                input_layernorm=kind == "cross" or not output_layernorm,
                attention_type=kind,
                fuse_qkv_params=fuse_qkv_params,
                qkv_weight_interleaved=qkv_weight_interleaved,
                rotary_pos_interleaved=rotary_pos_interleaved,
                qkv_format=attn_input_format,
                qk_norm_type=qk_norm_type,
                qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope,
                softmax_type=softmax_type,
                **shared,
            )

        self.self_attention = attention("self", self_attn_mask_type, window_size, bottom_right_diagonal)
        self.kv_channels = self.self_attention.hidden_size_per_attention_head
        if layer_type == "decoder":
            self.inter_attention = attention(
                "cross", enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **shared,
        )
        if output_layernorm:
            self.layernorm = NORMS[normalization](
                hidden_size,
                layernorm_epsilon,
                self.sequence_parallel or None,
                params_dtype,
                zero_centered_gamma,
                device=device,
            )

    def _add_branch(self, x: Tensor, results: Tensor | tuple[Tensor, Tensor], drop_path_rate: float) -> Tensor:
        """`results` is a child's output, or that and its norm's, which is then the residual."""
        branch, residual = results if isinstance(results, tuple) else (results, x)
        if self.training and self.hidden_dropout:
            branch = _dropout(branch, self.hidden_dropout)
        if self.training and drop_path_rate:
            factors = F.dropout(branch.new_ones(branch.shape[0], *[1] * (branch.ndim - 1)), drop_path_rate)
            return torch.addcmul(residual, branch, factors)
        return residual + branch

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        """The arguments are those of `MultiheadAttention.forward`. None means the constructor's value.

        The `enc_dec_*` and `*_kv` arguments are for cross attention: the keys of self attention have the `*_q` lengths.
        Rotary embeddings and biases apply to both.
        """
        check_type("hidden_states", hidden_states, Tensor)
        if self.layer_type == "encoder" and (encoder_output is not None or enc_dec_attn_mask is not None):
            name = "enc_dec_attn_mask" if encoder_output is None else "encoder_output"
            raise ArgumentError(f"{_OWNER}: {name} is given, but layer_type is 'encoder'")
        dtype = autocast_dtype(hidden_states)
        x = (hidden_states if dtype is None else hidden_states.to(dtype)).contiguous()
        shared = {
            "is_first_microbatch": is_first_microbatch,
            "inference_params": inference_params,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
        }

        attended = self.self_attention(
            x,
            attention_mask,
            attn_mask_type=self.self_attn_mask_type if self_attn_mask_type is None else self_attn_mask_type,
            window_size=self.window_size if window_size is None else window_size,
            bottom_right_diagonal=self.bottom_right_diagonal
            if bottom_right_diagonal is None
            else bottom_right_diagonal,
            **shared,
        )
        if self.parallel_attention_mlp:
            return self._add_branch(x, attended + self.layernorm_mlp(x, is_first_microbatch), self.drop_path_rate)
        x = self._add_branch(x, attended, self.drop_path_rate)
        if self.layer_type == "decoder":
            attended = self.inter_attention(
                x,
                enc_dec_attn_mask,
                encoder_output,
                enc_dec_attn_mask_type,
                enc_dec_window_size,
                enc_dec_bottom_right_diagonal,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                max_seqlen_kv=max_seqlen_kv,
                **shared,
            )
            x = self._add_branch(x, attended, 0.0)
        del attended
        x = self._add_branch(x, self.layernorm_mlp(x, is_first_microbatch), self.drop_path_rate)
        return self.layernorm(x) if self.output_layernorm else x
