"""A norm and a linear layer in one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nybble._arguments import check_size
from nybble.errors import ArgumentError
from nybble.pytorch.module.base import Device, InitMethod, results
from nybble.pytorch.module.linear import SplitLinearBase

Tensor = torch.Tensor


class LayerNormLinear(SplitLinearBase):
    """`Linear(LayerNorm(x))`, with the norm's output quantized as it is made.

    Results come in the order output, bias, norm output; a lone output is no tuple. The arguments that are not listed
    are those of `Linear`.

    Args:
        normalization: "LayerNorm", or "RMSNorm", under which `layer_norm_bias` is None.
        return_layernorm_output: Also returns the norm's output, unquantized and with a gradient.
        return_layernorm_output_gathered: Under `sequence_parallel`, that output has the tokens of all ranks.
        zero_centered_gamma: The norm multiplies by `1 + layer_norm_weight`, which starts at 0.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__(
            params_dtype, device, get_rng_state_tracker, fuse_wgrad_accumulation, delay_wgrad_compute, hints
        )
        if self._join(tp_group, tp_size, sequence_parallel).size > 1 and parallel_mode == "row":
            raise ArgumentError(
                "LayerNormLinear: parallel_mode is 'row', expected 'column' or None, as a norm needs all input features"
            )
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._add_norm(
            check_size("LayerNormLinear", "in_features", in_features), normalization, eps, zero_centered_gamma
        )
        self._add_linear(in_features, out_features, init_method, bias, parameters_split, parallel_mode)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Tensor | tuple[Tensor, ...]:
        """The arguments are those of `Linear.forward`."""
        weights, bias = self._weight_and_bias(fp8_output, fp8_grad)
        added = bias if bias.numel() and not self.return_bias else None
        x, norm = self._norm_of(inp, self.return_layernorm_output)
        y = self._linear("", x, weights, added, is_first_microbatch, norm=norm)
        return results(y, bias if self.return_bias else None, self._returned_norm(x))  # type: ignore[no-any-return]
