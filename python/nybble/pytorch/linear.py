"""Transformer Engine's linear layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.function import linear
from nybble.pytorch.module import QuantizingModule
from nybble.pytorch.state import LayerState

Tensor = torch.Tensor

_SPEED_HINTS = frozenset(
    [
        "ub_overlap_ag",
        "ub_overlap_rs",
        "ub_overlap_rs_dgrad",
        "ub_bulk_dgrad",
        "ub_bulk_wgrad",
        "ub_name",
        "symmetric_ar_type",
        "save_original_input",
        "name",
    ]
)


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


def _default_device() -> torch.device:
    """CUDA when there is a GPU, as in Transformer Engine, unless PyTorch has been told of another default."""
    chosen = any(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())
    return torch.device("cuda") if not chosen and torch.cuda.is_available() else torch.get_default_device()


class Linear(QuantizingModule):
    """`y = x @ weight.T + bias`, in low precision inside `te.autocast` and an ordinary layer outside it.

    Args:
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
        init_method: Callable[[Tensor], object] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        device: torch.device | str | int | None = None,
        *,
        delay_wgrad_compute: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not hasattr(size, "__index__"):
                check_type(name, size, int)
            if size < 0:
                raise ArgumentError(f"Linear: {name} is {size}, expected 0 or more")
        if unknown := hints.keys() - _SPEED_HINTS:
            raise ArgumentTypeError(f"Linear: unknown argument {min(unknown)!r}")
        if parallel_mode not in (None, "column", "row"):
            raise ArgumentError(f"Linear: parallel_mode is {parallel_mode!r}, expected None, 'column' or 'row'")
        if params_dtype is not None and not getattr(params_dtype, "is_floating_point", False):
            raise ArgumentTypeError(f"Linear: params_dtype is {params_dtype}, expected a floating-point type")
        if init_method is not None and not callable(init_method):
            raise ArgumentTypeError(f"Linear: init_method is a {type(init_method).__name__}, expected a function")
        if tp_group is not None:
            check_type("tp_group", tp_group, torch.distributed.ProcessGroup)
        # On one rank, parallel_mode and sequence_parallel split nothing.
        refuse_unless("Linear", "tp_size", tp_size, 1)
        refuse_unless("Linear", "the size of tp_group", 1 if tp_group is None else tp_group.size(), 1)
        refuse_unless("Linear", "fuse_wgrad_accumulation", fuse_wgrad_accumulation, False)
        refuse_unless("Linear", "delay_wgrad_compute", delay_wgrad_compute, False)

        self.in_features = int(in_features)
        self.out_features = int(out_features)
        self.use_bias = bias
        self.return_bias = return_bias
        self.tp_size = tp_size
        self.init_method = init_method
        self.get_rng_state_tracker = get_rng_state_tracker
        self.rng_tracker_name = rng_tracker_name
        self._nybble_state = LayerState()

        device = _default_device() if device is None else device
        sizes = _split_sizes(parameters_split, self.out_features)
        self.weight_names = tuple(prefix + "weight" for prefix in sizes)
        self.bias_names = tuple(prefix + "bias" for prefix in sizes)
        for name, rows in zip(self.weight_names, sizes.values(), strict=True):
            setattr(self, name, torch.nn.Parameter(torch.empty(rows, in_features, dtype=params_dtype, device=device)))
        for name, rows in zip(self.bias_names, sizes.values(), strict=True):
            values = torch.empty(rows if bias else 0, dtype=params_dtype, device=device)
            setattr(self, name, torch.nn.Parameter(values) if bias else values)
        if not getattr(self, self.weight_names[0]).is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters, first creating those on the meta device, and restarts delayed scaling."""
        for name, parameter in list(self.named_parameters(recurse=False)):
            if parameter.is_meta:
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device=_default_device())
                setattr(self, name, torch.nn.Parameter(values, parameter.requires_grad))
        with torch.no_grad():
            for name in self.weight_names:
                self._initialise(getattr(self, name))
            for name in self.bias_names:
                if getattr(self, name).is_meta:  # the empty stand-in of `bias=False`
                    setattr(self, name, torch.empty_like(getattr(self, name), device=_default_device()))
                getattr(self, name).zero_()
        self._nybble_state = LayerState()

    def _initialise(self, weight: Tensor) -> None:
        method = self.init_method or (lambda tensor: tensor.normal_(0, 0.023))
        if self.get_rng_state_tracker is None:
            method(weight)
            return
        with self.get_rng_state_tracker().fork(*[self.rng_tracker_name] if self.rng_tracker_name else []):
            method(weight)

    def _joined(self, names: tuple[str, ...]) -> Tensor:
        if len(names) == 1:
            return getattr(self, names[0])  # type: ignore[no-any-return]
        return torch.cat([getattr(self, name) for name in names])

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`is_first_microbatch=True` keeps the quantized weight, and False reuses it unless the weight has changed."""
        if fp8_output or fp8_grad:
            refuse_unless("Linear", "fp8_output" if fp8_output else "fp8_grad", True, False)
        bias = self._joined(self.bias_names)
        added = bias if bias.numel() and not self.return_bias else None
        y = linear(self._nybble_state, self.training, inp, self._joined(self.weight_names), added, is_first_microbatch)
        return (y, bias.to(y.dtype)) if self.return_bias else y

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"
