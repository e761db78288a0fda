"""CUDA graphs of modules in low precision.

Scales, histories and seeds live on the device and change in place, so a graph that captures a whole `te.autocast` and
its backward pass updates them at each replay. Whatever a replay could not do rightly runs eagerly instead.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError, NybbleError
from nybble.pytorch.runtime.contexts import autocast
from nybble.pytorch.runtime.scope import current_scope
from nybble.pytorch.runtime.state import LayerState
from nybble.pytorch.stored.model_init import QuantizedTensor
from nybble.pytorch.support import autograd_state as autograd
from nybble.recipe import Recipe

__all__ = ["make_graphed_callables"]

Tensor = torch.Tensor
Module = torch.nn.Module

_OLD_NAMES = {
    "fp8_enabled": "enabled",
    "fp8_calibrating": "calibrating",
    "fp8_recipe": "recipe",
    "fp8_group": "amax_reduction_group",
    "fp8_weight_caching": "cache_quantized_params",
}
_NEED_PYTHON = ("fuse_wgrad_accumulation", "delay_wgrad_compute", "get_rng_state_tracker")


def _states_of(module: Module) -> list[LayerState]:
    return [state for layer in module.modules() for state in getattr(layer, "_nybble_states", {}).values()]


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


class _Arguments(NamedTuple):
    """A call as a graph sees it. It quantizes the weights at every replay, whatever `is_first_microbatch` says."""

    leaves: list[Any]
    structure: pytree.TreeSpec

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Arguments:
        named = {name: None if name == "is_first_microbatch" else kwargs[name] for name in sorted(kwargs)}
        return cls(*pytree.tree_flatten((tuple(args), named)))

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Tensor))

    def form(self) -> tuple[Any, ...]:
        return self.structure, [
            (leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
            for leaf in self.leaves
        ]

    def cloned(self) -> _Arguments:
        tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in self.tensors()]
        return self.of(*self.with_tensors(tensors))

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


class _Forward:
    """Takes the place of a module's `forward`, and runs it in one precision."""

    def __init__(self, module: Module, precision: autocast, device_type: str) -> None:
        self.module = module
        self.eager: Callable[..., Any] = module.forward.eager if type(module.forward) is _Forward else module.forward
        self.precision = precision
        self.training = module.training
        self.torch_autocast = device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        self.graph: _Graph | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graph": None}  # it reads and writes the original's memory

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch.autocast(*self.torch_autocast, cache_enabled=False), self.precision:
            return self.eager(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training != self.training:
            return self.eager(*args, **kwargs)
        if self.graph is not None and self.graph.can_replay(arguments := _Arguments.of(args, kwargs)):
            return self.graph.replay(arguments)
        return self.run(args, kwargs)


class _Place(NamedTuple):
    """Of a graph among those that were captured together."""

    capture: object
    position: int

    def spares(self, other: _Place) -> bool:
        """Whether a replay here leaves alone what `other` has saved: only if that was in use when this was captured."""
        return self.capture is other.capture and self.position > other.position


class _Memory:
    """A pool that graphs share. It knows the replays whose saved tensors it holds for a backward pass."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Place, weakref.ref[Any]]] = []  # each spares those before it

    def is_free_for(self, place: _Place) -> bool:
        while self._waiting and self._waiting[-1][1]() is None:
            self._waiting.pop()
        return not self._waiting or place.spares(self._waiting[-1][0])

    def keep_for(self, place: _Place, node: torch.autograd.graph.Node) -> None:
        """Until the backward pass reaches `node`, or the node is dropped."""

        def begin_backward(_: object) -> None:
            found = [i for i, waiting in enumerate(self._waiting) if waiting is entry]
            if not found:
                raise NybbleError(
                    "a CUDA graph's saved tensors have been overwritten: each call of a graphed module takes one "
                    "backward pass, and those of modules that were graphed together go from the last to the first"
                )
            del self._waiting[found[0] :]

        entry: tuple[_Place, weakref.ref[Any]] = place, weakref.ref(begin_backward)
        self._waiting.append(entry)
        node.register_prehook(begin_backward)


_named_pools: weakref.WeakValueDictionary[Any, _Memory] = weakref.WeakValueDictionary()


class _Graph(Module):
    """What PyTorch captures: a module of tensors alone, with the parameters of the user's."""

    def __init__(self, target: _Forward, sample: _Arguments, memory: _Memory, place: _Place) -> None:
        super().__init__()
        self.run = target.run
        self.sample = sample.cloned()  # each replay writes its inputs there
        self.memory, self.place = memory, place
        self.form = sample.form()
        self.weights = torch.nn.ParameterList(target.module.parameters())
        self.layers = list(target.module.modules())
        self.addresses: list[Any] = []

    def forward(self, *tensors: Tensor) -> Any:
        return self.run(*self.sample.with_tensors(tensors))

    def find_addresses(self) -> list[Any]:
        """Of all that the graph reads and that Python could move."""
        found: list[Any] = []
        for layer in self.layers:
            for weight in layer._parameters.values():
                if weight is not None:
                    values = weight.codes if isinstance(weight, QuantizedTensor) else weight
                    found.append((id(weight), values.data_ptr(), weight.requires_grad))
            found += [buffer.data_ptr() for buffer in layer._buffers.values() if buffer is not None]
            for state in getattr(layer, "_nybble_states", {}).values():
                found.append(state.delayed and (state.delayed.scale.data_ptr(), state.delayed.amax_history.data_ptr()))
        return found

    def can_replay(self, arguments: _Arguments) -> bool:
        # An evaluation must leave the scales alone, and a checkpoint's recompute needs the earlier ones.
        trains = torch.is_grad_enabled() or not any(weight.requires_grad for weight in self.weights)
        is_plain = trains and autograd.checkpoint_region() is None and autograd.backward_pass_id() == -1
        fits = is_plain and arguments.form() == self.form and self.find_addresses() == self.addresses
        return fits and self.memory.is_free_for(self.place)

    def replay(self, arguments: _Arguments) -> Any:
        results = self.forward(*arguments.tensors())  # PyTorch has put the graph here
        nodes = [leaf.grad_fn for leaf in pytree.tree_leaves(results) if leaf.grad_fn is not None]
        # Outputs and gradients are the graph's own buffers, which the next replay overwrites.
        if nodes:
            self.memory.keep_for(self.place, nodes[0])
            nodes[0].register_hook(lambda grads, _: tuple(None if grad is None else grad.clone() for grad in grads))
        return pytree.tree_map(Tensor.clone, results)


@contextlib.contextmanager
def _leaving_no_trace(modules: Sequence[Module], device: torch.device) -> Iterator[None]:
    """Puts back what a warm-up moves, in place, because the graphs hold the addresses."""
    states = [state for module in modules for state in _states_of(module)]
    earlier = [copy.deepcopy(state.delayed) for state in states]
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
    token = current_scope.set(None)  # so that each module's own context is the outermost, and updates its scales
    try:
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        current_scope.reset(token)
        for buffer, values in buffers:
            buffer.detach().copy_(values)
        for state, before in zip(states, earlier, strict=True):
            if (delayed := state.delayed) is not None and delayed.plan is not None:
                before = before or delayed.fresh(state.experts, delayed.plan.history_length, delayed.scale.device)
                before.adopt(delayed.plan, None, 0)
                delayed.load(before)


def _why_eager(module: Module, retains_graph: bool) -> str | None:
    if retains_graph:
        return "retain_graph_in_backward is set"
    for layer in module.modules():
        for option in _NEED_PYTHON:
            if getattr(layer, option, None):
                return f"a layer has {option}"
    if any(state.weight_cache.kept is not None for state in _states_of(module)):
        return "it sets is_first_microbatch itself"
    return None


def _capture(
    forwards: Sequence[_Forward], samples: Sequence[_Arguments], options: Mapping[str, Any], retains_graph: bool
) -> None:
    graphs: dict[_Forward, _Graph] = {}
    capture = object()
    memory = _Memory() if options["pool"] is None else _named_pools.setdefault(options["pool"], _Memory())
    for forward, sample in zip(forwards, samples, strict=True):
        if sample.tensors() and all(map(_is_on_gpu, sample.tensors())):
            for state in _states_of(forward.module):
                state.weight_cache.clear()
            graphs[forward] = _Graph(forward, sample, memory, _Place(capture, len(graphs)))
    captured = {
        forward: graph for forward, graph in graphs.items() if _why_eager(forward.module, retains_graph) is None
    }
    if captured:
        tensors = tuple(graph.sample.tensors() for graph in captured.values())
        with _leaving_no_trace([forward.module for forward in captured], tensors[0][0].device):
            torch.cuda.make_graphed_callables(tuple(captured.values()), tensors, **options)
    for forward, graph in graphs.items():
        if reason := _why_eager(forward.module, retains_graph):  # which only the capture may have shown
            warnings.warn(f"{type(forward.module).__name__} runs without a CUDA graph: {reason}", stacklevel=3)
            for state in _states_of(forward.module):
                state.weight_cache.clear()
        else:
            graph.addresses, forward.graph = graph.find_addresses(), graph


def _settings(given: dict[str, Any], old_names: Mapping[str, Any]) -> dict[str, Any]:
    for old, value in old_names.items():
        if old not in _OLD_NAMES:
            raise ArgumentTypeError(f"make_graphed_callables: unknown argument {old!r}")
        if value is not None and given[_OLD_NAMES[old]] is not None:
            raise ArgumentError(f"make_graphed_callables: {old} and {_OLD_NAMES[old]} are both given, expected one")
        if value is not None:
            given[_OLD_NAMES[old]] = value
    return given


def _for_each(name: str, values: Any, count: int) -> Any:
    check_type(name, values, (tuple, list))
    if len(values) != count:
        raise ArgumentError(
            f"make_graphed_callables: {name} has {len(values)} entries, expected {count} as modules has"
        )
    return values


def make_graphed_callables(
    modules: Module | tuple[Module, ...],
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    **old_names: Any,
) -> Any:
    """Fixes the precision of each module and, if its sample is on a GPU, captures its two passes as CUDA graphs.

    It changes the modules' `forward` in place and returns them. They then run under the recipe given here and the
    `torch.autocast` of this call, whatever surrounds them, except after a switch between `train()` and `eval()`.
    Capturing leaves the samples, scales and random state as they were, and results are copies of the graph's buffers.

    Graphs share memory, so a call replays one only if the modules are called in the order given, and each once before
    its backward pass. Any other call runs eagerly, as does one whose arguments differ from the sample in more than the
    values of tensors, one under `no_grad` or a checkpoint, and one after a parameter or buffer was replaced. So does,
    with a warning, a module with `fuse_wgrad_accumulation`, `delay_wgrad_compute` or an RNG tracker.

    Args:
        modules: A module, or a tuple of them. `sample_args` and `sample_kwargs` then have an entry for each.
        enabled: False by default, and may be a tuple too. It and the next three are the arguments of `autocast`.
        num_warmup_iters, allow_unused_input, pool: Those of `torch.cuda.make_graphed_callables`.
        cache_quantized_params: A hint that does nothing. A graph always quantizes the weights.
        retain_graph_in_backward: Leaves the modules eager, with a warning. Without it a second backward pass through
            one replay raises, as does a pass through a module after one through an earlier module.
        old_names: `fp8_enabled`, `fp8_calibrating`, `fp8_recipe`, `fp8_group` and `fp8_weight_caching`.
    """
    new_values = enabled, calibrating, recipe, amax_reduction_group, cache_quantized_params
    settings = _settings(dict(zip(_OLD_NAMES.values(), new_values, strict=True)), old_names)
    is_one = not isinstance(modules, tuple)
    targets: Any = (modules,) if is_one else modules
    count, switches = len(targets), settings["enabled"] or False
    every = zip(
        targets,
        _for_each("sample_args", (sample_args,) if is_one else sample_args, count),
        _for_each("sample_kwargs", [sample_kwargs] * count if is_one or not sample_kwargs else sample_kwargs, count),
        _for_each("enabled", switches if isinstance(switches, tuple) else [switches] * count, count),
        strict=True,
    )
    shared = settings["calibrating"] or False, copy.copy(settings["recipe"]), settings["amax_reduction_group"]
    forwards, samples = [], []
    for module, args, kwargs, switch in every:
        check_type("modules", module, Module)
        check_type("sample_args", args, (tuple, list))
        samples.append(_Arguments.of(args, kwargs or {}))
        is_cuda = any(tensor.is_cuda for tensor in samples[-1].tensors())
        forwards.append(_Forward(module, autocast(switch, *shared), "cuda" if is_cuda else "cpu"))
    options = {"num_warmup_iters": num_warmup_iters, "allow_unused_input": allow_unused_input, "pool": pool}
    _capture(forwards, samples, options, retain_graph_in_backward)
    for forward in forwards:
        forward.module.forward = forward
    return modules
