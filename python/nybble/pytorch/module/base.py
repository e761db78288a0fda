"""The base of Transformer Engine's layers: their shared arguments, and how their parameters come to be."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from nybble._arguments import check_choice, check_eps
from nybble._arguments import check_size as check_size
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.functional.function import Norm, linear
from nybble.pytorch.functional.normalize import KINDS, normalize
from nybble.pytorch.module import fp8_meta
from nybble.pytorch.parallel.collectives import group_called
from nybble.pytorch.parallel.differentiable import communicate
from nybble.pytorch.parallel.split import Ranks, Split, mark_parallel
from nybble.pytorch.runtime.state import LayerState
from nybble.pytorch.runtime.state_dict import ExtraStateModule, QuantizingModule
from nybble.pytorch.stored.model_init import initialise, matrix_parameter
from nybble.pytorch.support.dtypes import check_floating
from nybble.pytorch.support.generators import borrowed_generator

Tensor = torch.Tensor
Device = torch.device | str | int | None
InitMethod = Callable[[Tensor], object]

DEFAULT_DEVIATION = 0.023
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


def leave_meta_device(module: torch.nn.Module, name: str) -> None:
    """Gives a parameter or tensor that is on the meta device memory on the default one. It keeps its attributes."""
    old = getattr(module, name)
    if not old.is_meta:
        return
    new = torch.empty_like(old, device=default_device())
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
        vars(new).update(vars(old) | vars(new))
    setattr(module, name, new)


def _normal(weight: Tensor) -> None:
    weight.normal_(0, DEFAULT_DEVIATION)


class TransformerEngineBaseModule(QuantizingModule, ExtraStateModule):
    """The base of the linear layers and of `DotProductAttention`. It is not a `torch.nn.Linear`.

    Matrices start normal with a standard deviation of 0.023, biases at 0 and norm weights at 1. A layer built on the
    "meta" device allocates nothing until `reset_parameters`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.tp_size = 1
        self._ranks = Ranks()
        self._modes: dict[str, str] = {}  # of the products that ranks share, by prefix
        self._partitions: dict[str, int] = {}  # by parameter: the dimension that ranks share out
        self._sections: dict[str, list[int]] = {}  # by parameter: its rows from each of several matrices
        self.sequence_parallel = self.save_original_input = False  # Megatron-LM reads the one and sets the other
        self.get_rng_state_tracker: Callable[[], Any] | None = None
        self.rng_tracker_name: str | None = None
        self.fuse_wgrad_accumulation = self.delay_wgrad_compute = False
        self.wgrad_accumulation_and_reduce_hooks: list[Callable[[], object]] = []
        self._nybble_states = {}
        self._initial: dict[str, InitMethod | float] = {}  # by parameter: a matrix's method, or a vector's value

    @property
    def fp8_meta(self) -> Mapping[str, Any]:
        """A read-only copy of the delayed-scaling state, for logging.

        "num_gemms" counts the layer's products. Once it has scales, "scaling_fwd" has a `scale` [3 * num_gemms] and an
        `amax_history` [length, 3 * num_gemms] for each product's input, weight and output, and "scaling_bwd" has two
        columns a product, for the gradients of its output and input. No result is quantized: those scales are 1.
        """
        return fp8_meta.snapshot(self._nybble_states.values())

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def backward_dw(self) -> None:
        """Under `delay_wgrad_compute`, computes the weight gradients of the oldest backward pass that left any.

        They go to `main_grad` under `fuse_wgrad_accumulation`, and are else added to `grad`.
        """
        if not self.delay_wgrad_compute:
            return
        for state in reversed(self._nybble_states.values()):
            if state.weight_gradients.deferred or any(weight.requires_grad for weight in self._weights_of(state)):
                state.weight_gradients.compute_oldest()
        for hook in self.wgrad_accumulation_and_reduce_hooks:
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """`hook()` runs after each `backward_dw`, where Megatron-LM starts to reduce the gradients."""
        self.wgrad_accumulation_and_reduce_hooks.append(hook)

    def _weights_of(self, state: LayerState) -> list[Tensor]:
        return [] if state.parameters is None else [getattr(self, name) for name in state.parameters[1]]

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives a layer that was built with `tp_size` alone its group, which must have that many ranks."""
        owner = type(self).__name__
        ranks = Ranks.of(owner, tp_group, self.tp_size)
        if ranks.size != self.tp_size and self._is_shared_out():
            raise ArgumentError(f"{owner}: tp_group has {ranks.size} ranks, expected tp_size, {self.tp_size}")
        self._ranks = ranks

    def _is_shared_out(self) -> bool:
        return bool(self._partitions)

    @property
    def tp_group(self) -> Any:
        """The tensor-parallel group, or None."""
        return group_called(self._ranks.name) if self._ranks.name else None

    @tp_group.setter
    def tp_group(self, tp_group: Any) -> None:
        self.set_tensor_parallel_group(tp_group)

    def _join(self, tp_group: Any, tp_size: int, sequence_parallel: bool) -> Ranks:
        self._ranks = Ranks.of(type(self).__name__, tp_group, tp_size)
        self.tp_size = self._ranks.size
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        return self._ranks

    def _mark_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            mark_parallel(parameter, self._partitions.get(name))
            if name not in self._partitions:
                parameter.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters, first creating those on the meta device, and restarts delayed scaling.

        With `defer_init` it does nothing.
        """
        if defer_init:
            return
        for name, initial in self._initial.items():
            leave_meta_device(self, name)
            if isinstance(initial, float):
                torch.nn.init.constant_(getattr(self, name), initial)
            else:
                with self._random_state_of(name):
                    initialise(getattr(self, name), initial)
        if self._partitions:
            self._mark_parameters()
        for prefix, state in self._nybble_states.items():
            self._nybble_states[prefix] = LayerState(None, state.experts, state.parameters)
            for weight in self._weights_of(state) if self.delay_wgrad_compute else ():
                weight.skip_backward_post_hook = True  # type: ignore[attr-defined]  # Megatron-LM waits for backward_dw

    @contextlib.contextmanager
    def _random_state_of(self, name: str) -> Iterator[None]:
        """Ranks share the global seed, so without a tracker their shards would start equal and stay so."""
        if self.get_rng_state_tracker is not None or self.tp_size == 1 or name not in self._partitions:
            with self._forked_random_state():
                yield
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        with borrowed_generator(getattr(self, name).device) as generator:
            generator.manual_seed(seed + self._shard_number())
            yield

    def _shard_number(self) -> int:
        """Until it has its group, a layer takes that to be of neighbouring ranks."""
        if self._ranks.name or not torch.distributed.is_initialized():
            return self._ranks.rank
        return torch.distributed.get_rank() % self.tp_size

    def _forked_random_state(self) -> contextlib.AbstractContextManager[object]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = [self.rng_tracker_name] if self.rng_tracker_name else []
        return self.get_rng_state_tracker().fork(*names)  # type: ignore[no-any-return]


class LinearBase(TransformerEngineBaseModule):
    """What the constructors of the layers with matrices share. Each ends with `_finish`."""

    return_layernorm_output = return_layernorm_output_gathered = False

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
            advice = "; the parameters' type is params_dtype" if min(unknown) == "dtype" else ""
            raise ArgumentTypeError(f"{owner}: unknown argument {min(unknown)!r}{advice}")
        if params_dtype is not None:
            check_floating(owner, "params_dtype", params_dtype)
        self.fuse_wgrad_accumulation = bool(fuse_wgrad_accumulation)
        self.delay_wgrad_compute = bool(delay_wgrad_compute)
        self.get_rng_state_tracker = get_rng_state_tracker
        self._placement: dict[str, Any] = {
            "dtype": params_dtype,
            "device": default_device() if device is None else device,
        }

    def _add_matrix(self, name: str, shape: tuple[int, ...], method: InitMethod | None) -> None:
        if method is not None and not callable(method):
            raise ArgumentTypeError(
                f"{type(self).__name__}: init_method is a {type(method).__name__}, expected a function"
            )
        setattr(self, name, matrix_parameter(torch.empty(shape, **self._placement)))
        self._initial[name] = method or _normal

    def _add_vector(self, name: str, size: int | tuple[int, int], value: float = 0.0, present: bool = True) -> None:
        """One that is not `present` is an empty tensor, and no parameter."""
        values = torch.empty(size if present else 0, **self._placement)
        setattr(self, name, torch.nn.Parameter(values) if present else values)
        self._initial[name] = value

    def _add_norm(self, size: int, normalization: str, eps: float, zero_centered_gamma: bool) -> None:
        owner = type(self).__name__
        check_choice(f"{owner}: normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = check_eps(owner, eps)
        self.zero_centered_gamma = bool(zero_centered_gamma)
        self._add_vector("layer_norm_weight", size, 0.0 if zero_centered_gamma else 1.0)
        if normalization == "LayerNorm":
            self._add_vector("layer_norm_bias", size)
        else:
            self.layer_norm_bias = None

    def _share_out(self, prefix: str, mode: str | None, weights: Sequence[str], biases: Sequence[str]) -> None:
        """Records how ranks share one product, whose parameters have their sizes on one rank."""
        if mode is not None:
            self._partitions |= dict.fromkeys([*weights, *biases] if mode == "column" else weights, int(mode == "row"))
            if self.tp_size > 1:
                self._modes[prefix] = mode

    def _own_features(self, mode: str | None, in_features: int, out_features: int) -> tuple[int, int]:
        """This rank's, from the layer's."""
        owner, ranks = type(self).__name__, self._ranks
        sizes = check_size(owner, "in_features", in_features), check_size(owner, "out_features", out_features)
        return (
            ranks.share_of(owner, "in_features", sizes[0]) if mode == "row" else sizes[0],
            ranks.share_of(owner, "out_features", sizes[1]) if mode == "column" else sizes[1],
        )

    def _split(self, prefix: str) -> Split | None:
        if prefix not in self._modes:
            return None
        self._ranks.check_known()
        outside = "sequence" if self.sequence_parallel else "replicated"
        return Split(self._modes[prefix], outside, self.tp_size, self._ranks.name)

    def _returned_norm(self, normalized: Tensor) -> Tensor | None:
        if not self.return_layernorm_output:
            return None
        if self.return_layernorm_output_gathered and self.sequence_parallel and self._modes:
            return communicate(normalized, "all_gather", self._ranks.name, self.tp_size)
        return normalized

    def _finish(self, products: Mapping[str, Sequence[str]], experts: int = 1) -> None:
        """`products` has the names of each one's weights, by the prefix of its keys in a `state_dict`."""
        for prefix, names in products.items():
            self._nybble_states[prefix] = LayerState(None, experts, (self._parameters, names))
        del self._placement
        if self._partitions:
            self._mark_parameters()
        self.reset_parameters(defer_init=next(self.parameters()).is_meta)

    def _linear(
        self, prefix: str, x: Any, weight: Any, bias: Tensor | None, is_first_microbatch: bool | None, **more: Any
    ) -> Any:
        """`linear` for one of the layer's products, with the layer's options."""
        state, accumulate, defer = self._nybble_states[prefix], self.fuse_wgrad_accumulation, self.delay_wgrad_compute
        if self._modes:
            more["split"] = self._split(prefix)
        return linear(state, self.training, x, weight, bias, is_first_microbatch, accumulate, defer, **more)

    def _norm_of(self, x: Tensor, is_returned: bool) -> tuple[Tensor, Norm | None]:
        """The arguments of `linear`. A norm that is returned has to be written out, so it runs on its own."""
        kind = KINDS[self.normalization]
        norm = Norm(self.layer_norm_weight, self.layer_norm_bias, kind, float(self.eps), self.zero_centered_gamma)  # type: ignore[arg-type]
        return (normalize(x, *norm), None) if is_returned else (x, norm)


def results(y: Tensor, bias: Tensor | None, normalized: Tensor | None = None) -> Any:
    """A layer's output and whichever of the others it returns. A lone output is no tuple."""
    if bias is None:
        return y if normalized is None else (y, normalized)
    bias = bias.to(y.dtype) if bias.numel() else y.new_empty(0)
    return (y, bias) if normalized is None else (y, bias, normalized)
