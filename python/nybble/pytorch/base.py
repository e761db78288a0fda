"""The base of Transformer Engine's layers: their shared arguments, and how their parameters come to be."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._device import DeviceContext

from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.module import ExtraStateModule, QuantizingModule
from nybble.pytorch.state import LayerState

Tensor = torch.Tensor
Device = torch.device | str | int | None
InitMethod = Callable[[Tensor], object]

SPEED_HINTS = frozenset(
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


def default_device() -> torch.device:
    """CUDA when there is a GPU, as in Transformer Engine, unless PyTorch has been told of another default."""
    chosen = any(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())
    return torch.device("cuda") if not chosen and torch.cuda.is_available() else torch.get_default_device()


def check_size(owner: str, name: str, size: int) -> int:
    if not hasattr(size, "__index__"):
        check_type(name, size, int)
    if size < 0:
        raise ArgumentError(f"{owner}: {name} is {size}, expected 0 or more")
    return int(size)


def check_one_rank(owner: str, tp_group: Any, tp_size: int = 1, parallel_mode: str | None = None) -> None:
    """Refuses tensor parallelism. On one rank, `parallel_mode` and `sequence_parallel` split nothing."""
    if parallel_mode not in (None, "column", "row"):
        raise ArgumentError(f"{owner}: parallel_mode is {parallel_mode!r}, expected None, 'column' or 'row'")
    if tp_group is not None:
        check_type("tp_group", tp_group, torch.distributed.ProcessGroup)
    refuse_unless(owner, "tp_size", tp_size, 1)
    refuse_unless(owner, "the size of tp_group", 1 if tp_group is None else tp_group.size(), 1)


def _normal(weight: Tensor) -> None:
    weight.normal_(0, 0.023)


class TransformerEngineBaseModule(QuantizingModule, ExtraStateModule):
    """The base of the linear layers and of `DotProductAttention`. It is not a `torch.nn.Linear`.

    Matrices start normal with a standard deviation of 0.023, biases at 0 and norm weights at 1. A layer built on the
    "meta" device allocates nothing until `reset_parameters`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.tp_size = 1
        self.tp_group: Any = None
        self.get_rng_state_tracker: Callable[[], Any] | None = None
        self.rng_tracker_name: str | None = None
        self._nybble_states = {}
        self._initial: dict[str, InitMethod | float] = {}  # by parameter: a matrix's method, or a vector's value

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Takes None or a group of one rank."""
        check_one_rank(type(self).__name__, tp_group)
        self.tp_group = tp_group

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters, first creating those on the meta device, and restarts delayed scaling.

        With `defer_init` it does nothing.
        """
        if defer_init:
            return
        for name, initial in self._initial.items():
            values = getattr(self, name)
            if values.is_meta:
                created = torch.empty(values.shape, dtype=values.dtype, device=default_device())
                is_parameter = isinstance(values, torch.nn.Parameter)
                setattr(self, name, torch.nn.Parameter(created, values.requires_grad) if is_parameter else created)
            with torch.no_grad():
                if isinstance(initial, float):
                    getattr(self, name).fill_(initial)
                else:
                    with self._forked_random_state():
                        initial(getattr(self, name))
        self._nybble_states = {prefix: LayerState() for prefix in self._nybble_states}

    def _forked_random_state(self) -> contextlib.AbstractContextManager[object]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = [self.rng_tracker_name] if self.rng_tracker_name else []
        return self.get_rng_state_tracker().fork(*names)  # type: ignore[no-any-return]


class LinearBase(TransformerEngineBaseModule):
    """What the constructors of the layers with matrices share. Each ends with `_finish`."""

    def __init__(
        self,
        params_dtype: torch.dtype | None,
        device: Device,
        get_rng_state_tracker: Callable[[], Any] | None,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        hints: Mapping[str, Any],
    ) -> None:
        super().__init__(hints.get("name"))
        owner = type(self).__name__
        if unknown := hints.keys() - SPEED_HINTS:
            raise ArgumentTypeError(f"{owner}: unknown argument {min(unknown)!r}")
        if params_dtype is not None and not getattr(params_dtype, "is_floating_point", False):
            raise ArgumentTypeError(f"{owner}: params_dtype is {params_dtype}, expected a floating-point type")
        refuse_unless(owner, "fuse_wgrad_accumulation", fuse_wgrad_accumulation, False)
        refuse_unless(owner, "delay_wgrad_compute", delay_wgrad_compute, False)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.get_rng_state_tracker = get_rng_state_tracker
        self._placement: dict[str, Any] = {
            "dtype": params_dtype,
            "device": default_device() if device is None else device,
        }

    def _add_matrix(self, name: str, rows: int, columns: int, method: InitMethod | None) -> None:
        if method is not None and not callable(method):
            raise ArgumentTypeError(
                f"{type(self).__name__}: init_method is a {type(method).__name__}, expected a function"
            )
        setattr(self, name, torch.nn.Parameter(torch.empty(rows, columns, **self._placement)))
        self._initial[name] = method or _normal

    def _add_vector(self, name: str, size: int, value: float = 0.0, present: bool = True) -> None:
        """One that is not `present` is an empty tensor, and no parameter."""
        values = torch.empty(size if present else 0, **self._placement)
        setattr(self, name, torch.nn.Parameter(values) if present else values)
        self._initial[name] = value

    def _finish(self, *prefixes: str) -> None:
        """Gives the product of each prefix a state, and initialises the parameters unless they are on "meta"."""
        self._nybble_states = {prefix: LayerState() for prefix in prefixes}
        del self._placement
        if not next(self.parameters()).is_meta:
            self.reset_parameters()

    def _joined(self, names: tuple[str, ...]) -> Tensor:
        if len(names) == 1:
            return getattr(self, names[0])  # type: ignore[no-any-return]
        return torch.cat([getattr(self, name) for name in names])

    def _add_norm(self, size: int, normalization: str, eps: float, zero_centered_gamma: bool) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ArgumentError(
                f"{type(self).__name__}: normalization is {normalization!r}, expected 'LayerNorm' or 'RMSNorm'"
            )
        self.normalization = normalization
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self._add_vector("layer_norm_weight", size, 0.0 if zero_centered_gamma else 1.0)
        if normalization == "LayerNorm":
            self._add_vector("layer_norm_bias", size)
        else:
            self.layer_norm_bias = None
