"""The linear layers of many experts, run as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nybble._arguments import refuse_given
from nybble.errors import ArgumentError
from nybble.pytorch.module.base import Device, InitMethod, LinearBase, check_size
from nybble.pytorch.parallel.split import check_mode
from nybble.pytorch.stored.model_init import stores_quantized

Tensor = torch.Tensor


class _EachExpert:
    """Gives `method` one expert's matrix at a time, since it may read its fan-in from the shape."""

    def __init__(self, method: InitMethod) -> None:
        self.method = method

    def __call__(self, stack: Tensor) -> None:
        for matrix in stack:
            self.method(matrix)


class GroupedLinear(LinearBase):
    """`num_gemms` linear layers of one shape, each applied to its own run of the input's rows.

    Each has its own scales, and gives what a `Linear` would. No run needs padding. An expert without rows gets
    gradients of 0. The parameters are `weight0`, `bias0`, `weight1` and so on. The arguments that are not listed are
    those of `Linear`.

    Args:
        parallel_mode: Shares out each matrix as `Linear` does, but never communicates: the caller gathers tokens and
            sums results, and each shard has scales of its own. More than one rank needs `bias=False`.
        return_bias: Returns `(output, list of biases)`, with the biases not added.
        single_grouped_weight: Keeps one `weight` of shape [num_gemms, out_features, in_features] instead.
        single_grouped_bias: Keeps one `bias` of shape [num_gemms, out_features] instead.
        use_grouped_tensor: A hint that changes no result, and does nothing.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
        **hints: Any,
    ) -> None:
        super().__init__(
            params_dtype, device, get_rng_state_tracker, fuse_wgrad_accumulation, delay_wgrad_compute, hints
        )
        if self._join(tp_group, tp_size, sequence_parallel).size > 1 and bias:
            raise ArgumentError(f"GroupedLinear: bias is True, which tp_size {self.tp_size} does not support")
        self.parallel_mode = check_mode("GroupedLinear", parallel_mode)
        self.num_gemms = experts = check_size("GroupedLinear", "num_gemms", num_gemms, 1)
        if single_grouped_weight and stores_quantized():
            raise ArgumentError(
                "GroupedLinear: single_grouped_weight is True, but quantized_model_init stores matrices"
            )
        self.in_features, self.out_features = self._own_features(parallel_mode, in_features, out_features)
        self.rng_tracker_name = rng_tracker_name
        self.use_bias = bias
        self.return_bias = return_bias
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias
        self.weight_names = ["weight"] if single_grouped_weight else [f"weight{i}" for i in range(experts)]
        self.bias_names = ["bias"] if single_grouped_bias else [f"bias{i}" for i in range(experts)]

        shape = self.out_features, self.in_features
        if single_grouped_weight:
            self._add_matrix(
                "weight", (experts, *shape), _EachExpert(init_method) if callable(init_method) else init_method
            )
        for i in range(experts):
            if not single_grouped_weight:
                self._add_matrix(f"weight{i}", shape, init_method)
            if not single_grouped_bias:
                self._add_vector(f"bias{i}", self.out_features, present=bias)
        if single_grouped_bias:
            self._add_vector("bias", (experts, self.out_features), present=bias)
        if parallel_mode is not None:
            self._partitions = dict.fromkeys(self.weight_names, int(parallel_mode == "row") + single_grouped_weight)
        self._finish({"": self.weight_names}, experts)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: None = None,
        dgrad_out: None = None,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """Takes an input of shape [..., in_features], whose rows are sorted by expert.

        Args:
            m_splits: The number of rows of each expert. Reading a tensor of them from a GPU waits for it.
            is_first_microbatch: As in `Linear.forward`.
            out, dgrad_out: Must be None.
        """
        refuse_given("GroupedLinear", out=out, dgrad_out=dgrad_out)
        if m_splits is None:
            raise ArgumentError("GroupedLinear: m_splits is None, expected the number of rows of each expert")
        weights = [getattr(self, name) for name in self.weight_names]
        biases = [getattr(self, name) for name in self.bias_names] if self.use_bias else []
        added = None
        if biases and not self.return_bias:
            added = biases[0] if self.single_grouped_bias else torch.stack(biases)
        y: Tensor = self._linear("", inp, weights, added, is_first_microbatch, m_splits=m_splits)
        if not self.return_bias:
            return y
        if not biases:
            return y, [y.new_empty(0) for _ in range(self.num_gemms)]
        return y, [bias.to(y.dtype) for bias in (biases[0].unbind() if self.single_grouped_bias else biases)]

    # Megatron-LM's checkpoints use these, and `fp8_meta["fp8_checkpoint"]`, to learn that `_extra_state` is empty.
    fp8 = fp8_calibration = False

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Does nothing: scales are created by the first call that needs them, or by loading them."""

    def extra_repr(self) -> str:
        sizes = f"num_gemms={self.num_gemms}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}"
