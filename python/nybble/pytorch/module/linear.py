"""Transformer Engine's linear layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError
from nybble.pytorch.functional.function import linear
from nybble.pytorch.module.base import Device, InitMethod, LinearBase, results
from nybble.pytorch.parallel.split import check_mode
from nybble.pytorch.stored.model_init import stores_quantized

Tensor = torch.Tensor


def _split_sizes(split: Sequence[str] | Mapping[str, int] | None, rows: int) -> dict[str, int]:
    """The rows of each part, by the prefix of its parameters' names."""
    if split is None:
        return {"": rows}
    check_type("parameters_split", split, (tuple, list, dict))
    for name in split:
        check_type("a name in parameters_split", name, str)
    sizes = split if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if sum(parts.values()) != rows or min(parts.values(), default=0) <= 0:
        raise ArgumentError(f"parameters_split is {split!r}, which does not share out {rows} output features")
    return parts


class SplitLinearBase(LinearBase):
    """A layer with one matrix, whose rows may be shared out among several parameters."""

    def _add_linear(
        self,
        in_features: int,
        out_features: int,
        init_method: InitMethod | None,
        bias: bool,
        parameters_split: Sequence[str] | Mapping[str, int] | None,
        parallel_mode: str | None,
    ) -> None:
        owner = type(self).__name__
        self.parallel_mode = check_mode(owner, parallel_mode)
        self.in_features, self.out_features = self._own_features(parallel_mode, in_features, out_features)
        self.use_bias = bias
        sizes = _split_sizes(parameters_split, int(out_features))
        if parallel_mode == "column":
            sizes = {name: self._ranks.share_of(owner, f"the size of {name}weight", n) for name, n in sizes.items()}
        if len(sizes) > 1 and stores_quantized():
            raise ArgumentError(
                f"parameters_split is {parameters_split!r} under quantized_model_init, which stores whole matrices: "
                "leave it out, or in attention set fuse_qkv_params=True"
            )
        self.weight_names = tuple(prefix + "weight" for prefix in sizes)
        self.bias_names = tuple(prefix + "bias" for prefix in sizes)
        for name, rows in zip(self.weight_names, sizes.values(), strict=True):
            self._add_matrix(name, (rows, self.in_features), init_method)
        for name, rows in zip(self.bias_names, sizes.values(), strict=True):
            self._add_vector(name, rows, present=bias)
        self._share_out("", parallel_mode, self.weight_names, self.bias_names)
        self._finish({"": self.weight_names})

    def _weight_and_bias(self, fp8_output: bool, fp8_grad: bool) -> tuple[list[Tensor], Tensor]:
        if fp8_output or fp8_grad:
            refuse_unless(type(self).__name__, "fp8_output" if fp8_output else "fp8_grad", True, False)
        if len(self.weight_names) == 1:
            return [getattr(self, self.weight_names[0])], getattr(self, self.bias_names[0])
        biases = [getattr(self, name) for name in self.bias_names]
        return [getattr(self, name) for name in self.weight_names], torch.cat(biases)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(SplitLinearBase):
    """`y = x @ weight.T + bias`, in low precision inside `te.autocast` and an ordinary layer outside it.

    Args:
        parallel_mode: How the ranks of `tp_group` share the layer, whose sizes are given whole. Under "column" each has
            some output features, and the input's gradient is summed over them. Under "row" each has some input
            features, and the output is summed over them before the bias is added.
        tp_size: The size of a group that `set_tensor_parallel_group` will give later. `tp_group` overrides it.
        sequence_parallel: Ranks share out dimension 0 of a column layer's input and of a row layer's output. The
            gradients of parameters that have the attribute `sequence_parallel` are then for you to sum over the ranks.
        fuse_wgrad_accumulation: Adds the weight's gradient to `weight.main_grad`, which the caller sets, often in
            float32, and leaves `weight.grad` alone. It replaces what earlier backward passes left there if
            `is_first_microbatch` or `weight.overwrite_main_grad` is true. If the weight has `grad_added_to_main_grad`,
            that is set and autograd gets a placeholder, which is zeros under `weight.zero_out_wgrad`.
        delay_wgrad_compute: The weight's gradient is computed only when `backward_dw` is called.
        init_method: Fills the weight in place. By default it is normal, with a standard deviation of 0.023.
        return_bias: Returns `(output, bias)`, with the bias not added.
        parameters_split: Names, or a dict of name to rows, that give `<name>_weight` and `<name>_bias` in place of
            `weight` and `bias`. The parts are still quantized as one matrix.
        device: By default CUDA if there is a GPU. With "meta", nothing is allocated until `reset_parameters`.
        get_rng_state_tracker: Gives an object in whose `fork(rng_tracker_name)` the weight is initialised.
        hints: `ub_*`, `symmetric_ar_type`, `save_original_input` and `name` change no result, and do nothing.
    """

    def __init__(
        self,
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
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__(
            params_dtype, device, get_rng_state_tracker, fuse_wgrad_accumulation, delay_wgrad_compute, hints
        )
        self._join(tp_group, tp_size, sequence_parallel)
        self.rng_tracker_name = rng_tracker_name
        self.return_bias = return_bias
        self._add_linear(in_features, out_features, init_method, bias, parameters_split, parallel_mode)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes an input of shape [..., in_features].

        Args:
            is_first_microbatch: True keeps the quantized weight, and False reuses it unless the weight has changed.
            fp8_output, fp8_grad: Must be False: results are never quantized.
        """
        # Attributes of a module are slow to read, but a subclass may have changed what they give.
        own = self._parameters if type(self) is Linear else {}
        weight: Any = own.get("weight")
        bias: Any = own.get("bias", self.__dict__.get("bias"))
        if weight is None or bias is None or fp8_output or fp8_grad:
            weight, bias = self._weight_and_bias(fp8_output, fp8_grad)
        added = bias if bias.numel() and not self.return_bias else None
        state, accumulate, defer = self._nybble_states[""], self.fuse_wgrad_accumulation, self.delay_wgrad_compute
        if self._modes:
            y: Tensor = self._linear("", inp, weight, added, is_first_microbatch)
        else:
            y = linear(state, self.training, inp, weight, added, is_first_microbatch, accumulate, defer)
        return results(y, bias) if self.return_bias else y
