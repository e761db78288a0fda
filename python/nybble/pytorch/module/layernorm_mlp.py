"""A norm and a two-layer perceptron in one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from nybble._arguments import check_size
from nybble.jit.tracing import Function
from nybble.pytorch.functional.activations import nonlinearity
from nybble.pytorch.module.base import Device, InitMethod, LinearBase, results

Tensor = torch.Tensor


class LayerNormMLP(LinearBase):
    """`fc2(activation(fc1(LayerNorm(x))))`, with no residual. The norm and the activation quantize as they compute.

    Results come in the order output, bias, norm output; a lone output is no tuple. The arguments that are not listed
    are those of `LayerNormLinear`.

    Args:
        activation: "gelu" (the tanh form), "qgelu", "relu", "srelu" or "silu"; or a gated one, "geglu", "qgeglu",
            "reglu", "sreglu", "swiglu", "glu" or "clamped_swiglu". Under a gated one fc1 has twice the rows, and the
            result is the activation of their first half times their second. Or a `jit.function`: one with two
            arguments is gated, and gets those two halves.
        activation_params: `limit`, `alpha` and `glu_linear_offset` of "clamped_swiglu".
        output_layer_init_method: Fills `fc2_weight` in place, as `init_method` does `fc1_weight`.
        return_bias: Returns `fc2_bias` instead of adding it.
        set_parallel_mode: The ranks of `tp_group` share fc1 by column and fc2 by row. Under a gated activation, each
            rank's `fc1_weight` has two halves of its own.
        seq_length, micro_batch_size, checkpoint: Hints that change no result, and do nothing.
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str | Function = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__(
            params_dtype, device, get_rng_state_tracker, fuse_wgrad_accumulation, delay_wgrad_compute, hints
        )
        ranks = self._join(tp_group, tp_size, sequence_parallel)
        self.hidden_size = check_size("LayerNormMLP", "hidden_size", hidden_size)
        self.ffn_hidden_size = check_size("LayerNormMLP", "ffn_hidden_size", ffn_hidden_size)
        self.activation = activation
        self.activation_params = activation_params
        self.use_bias = bias
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.set_parallel_mode = set_parallel_mode

        width = self.ffn_hidden_size
        if set_parallel_mode:
            width = ranks.share_of("LayerNormMLP", "ffn_hidden_size", width)
            self._share_out("fc1_", "column", ["fc1_weight"], ["fc1_bias"])
            self._share_out("fc2_", "row", ["fc2_weight"], ["fc2_bias"])
        fc1_rows = width * (2 if nonlinearity(activation, activation_params).gated else 1)
        self._sections = {name: [width] * 2 for name in ("fc1_weight", "fc1_bias") if fc1_rows != width}
        self._add_norm(self.hidden_size, normalization, eps, zero_centered_gamma)
        self._add_matrix("fc1_weight", (fc1_rows, self.hidden_size), init_method)
        self._add_vector("fc1_bias", fc1_rows, present=bias)
        self._add_matrix("fc2_weight", (self.hidden_size, width), output_layer_init_method)
        self._add_vector("fc2_bias", self.hidden_size, present=bias)
        self._finish({"fc1_": ["fc1_weight"], "fc2_": ["fc2_weight"]})

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor | tuple[Tensor, ...]:
        """`is_first_microbatch` is as in `Linear.forward`."""
        fc1_bias, fc2_bias = self.fc1_bias, self.fc2_bias
        activation = nonlinearity(self.activation, self.activation_params)
        x, norm = self._norm_of(inp, self.return_layernorm_output)
        added = fc1_bias if fc1_bias.numel() else None
        hidden = self._linear("fc1_", x, self.fc1_weight, added, is_first_microbatch, norm=norm, activation=activation)
        added = fc2_bias if fc2_bias.numel() and not self.return_bias else None
        y = self._linear("fc2_", hidden, self.fc2_weight, added, is_first_microbatch)
        return results(y, fc2_bias if self.return_bias else None, self._returned_norm(x))  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, ffn_hidden_size={self.ffn_hidden_size}, activation={self.activation!r}"
