"""Linear operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nybble._arguments import check_size, check_type, refuse_unless
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.module import grouped_linear
from nybble.pytorch.module.base import Device, LinearBase, default_device, leave_meta_device
from nybble.pytorch.ops._base import BasicOperation, FusedOperation, as_weights_type
from nybble.pytorch.parallel.split import Ranks, check_mode, mark_parallel

Tensor = torch.Tensor


def _as_in_pytorch(weight: Tensor) -> None:
    if weight.numel():
        torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5))


class BasicLinear(LinearBase, BasicOperation):
    """`x @ weight.T`, in low precision inside `te.autocast`. The weight starts as `torch.nn.Linear`'s does.

    Args:
        tensor_parallel_mode, tensor_parallel_group: The `parallel_mode` and `tp_group` of `te.Linear`. With a mode, no
            group means all ranks.
        rng_state_tracker_function: The `get_rng_state_tracker` of `te.Linear`.
        accumulate_into_main_grad: The `fuse_wgrad_accumulation` of `te.Linear`.
        userbuffers_options: A hint that changes no result, and does nothing.
    """

    weight: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: Any = None,
    ) -> None:
        super().__init__(dtype, device, rng_state_tracker_function, accumulate_into_main_grad, False, {})
        self.tensor_parallel_mode = mode = check_mode("BasicLinear", tensor_parallel_mode)
        self._join(_group_for(mode is not None, tensor_parallel_group), 1, sequence_parallel)
        self.in_features, self.out_features = self._own_features(mode, in_features, out_features)
        self._add_matrix("weight", (self.out_features, self.in_features), _as_in_pytorch)
        self._share_out("", mode, ["weight"], [])
        self._finish({"": ["weight"]})

    def forward(self, input: Tensor) -> Tensor:
        return self._linear("", as_weights_type(input, self.weight), self.weight, None, None)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def _group_for(is_parallel: bool, group: Any) -> Any:
    """No group means all ranks."""
    if is_parallel and group is None and torch.distributed.is_available():
        return torch.distributed.group.WORLD
    return group if is_parallel else None


class Bias(BasicOperation):
    """Adds `bias`, which starts at 0, along the last dimension. With `tensor_parallel`, the ranks share it out."""

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        self._ranks = Ranks.of("Bias", _group_for(tensor_parallel, tensor_parallel_group))
        self._partitions = {"bias": 0} if tensor_parallel else {}
        size = self._ranks.share_of("Bias", "size", check_size("Bias", "size", size))
        device = default_device() if device is None else device
        self.bias = torch.nn.Parameter(torch.zeros(size, device=device, dtype=dtype))
        mark_parallel(self.bias, self._partitions.get("bias"))

    def reset_parameters(self) -> None:
        """Zeroes the bias, first creating it if it is on the meta device."""
        leave_meta_device(self, "bias")
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        check_type("input", input, Tensor)
        if input.shape[-1:] != self.bias.shape:
            raise ShapeError(f"Bias: input has shape {list(input.shape)}, expected [..., {len(self.bias)}]")
        return input + self.bias.to(input.dtype)


class Linear(FusedOperation):
    """A `BasicLinear` and a `Bias`, under whose names it saves `weight` and `bias`. `options` are the first one's."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True, **options: Any) -> None:
        super().__init__()
        self.basic_ops = torch.nn.ModuleList([BasicLinear(in_features, out_features, **options)])
        if bias:
            product: Any = self.basic_ops[0]
            by_column = product.tensor_parallel_mode == "column"
            shared = {name: options.get(name) for name in ("device", "dtype", "tensor_parallel_group")}
            self.basic_ops.append(Bias(out_features, tensor_parallel=by_column, **shared))
            if product.sequence_parallel and not by_column:
                vars(self.bias)["sequence_parallel"] = True

    @property
    def weight(self) -> Tensor:
        return self.basic_ops[0].weight  # type: ignore[return-value]

    @property
    def bias(self) -> Tensor | None:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif name == "weight" or len(self.basic_ops) > 1:
            setattr(self.basic_ops[int(name == "bias")], name, value)
        elif value is not None:
            raise ArgumentError("Linear: bias is assigned, but the operation was built with bias=False")

    def reset_parameters(self) -> None:
        """Initialises the parameters, first creating those on the meta device."""
        for operation in self.basic_ops:
            operation.reset_parameters()  # type: ignore[operator]

    def forward(self, input: Tensor) -> Tensor:
        product: Any = self.basic_ops[0]
        return product._linear("", as_weights_type(input, product.weight), product.weight, self.bias, None)  # type: ignore[no-any-return]


class GroupedLinear(grouped_linear.GroupedLinear, BasicOperation):
    """`te.GroupedLinear`, with the keywords and first weights of `BasicLinear`. Row counts come as an extra input.

    Args:
        scale_bias: Must be False.
        split_alignment: A hint that changes no result, and does nothing.
    """

    num_extra_inputs = 1

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
        split_alignment: int | None = None,
    ) -> None:
        refuse_unless("GroupedLinear", "scale_bias", scale_bias, False)
        super().__init__(
            num_groups,
            in_features,
            out_features,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=_as_in_pytorch,
            bias=bias,
            params_dtype=dtype,
            device=device,
            delay_wgrad_compute=delay_wgrad_compute,
            single_grouped_weight=single_grouped_weight,
            single_grouped_bias=single_grouped_bias,
        )
        self.num_groups = self.num_gemms

    def forward(self, input: Tensor, split_sizes: Sequence[int] | Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(as_weights_type(input, getattr(self, self.weight_names[0])), split_sizes)  # type: ignore[return-value]
