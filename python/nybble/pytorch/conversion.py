"""`te.convert`: makes the linear layers of any PyTorch model follow `te.autocast`."""

from __future__ import annotations

import fnmatch
import logging
from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.converted import (
    Converted,
    ConvertedConv1D,
    ConvertedExperts,
    ConvertedLinear,
    ConvertedLlama4Experts,
    ConvertedRouter,
    conv1d_class,
    converted_class,
)
from nybble.pytorch.module import QuantizingModule

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Patterns = str | Sequence[str]

_HEAD_NAMES = frozenset({"lm_head", "head", "embed_out"})
_ROUTER = "a router"
_ROUTER_NAMES = frozenset({"router", "shared_expert_gate"})

logger = logging.getLogger("nybble")


def _linear_base(kind: type[nn.Module]) -> type[nn.Module] | None:
    return next((base for base in (nn.Linear, conv1d_class()) if base is not None and issubclass(kind, base)), None)


def _experts_mixin(module: nn.Module) -> type[Converted] | str:
    forward = type(module).forward
    if "forward" in vars(module):
        return "the layer has a forward of its own"
    if forward.__qualname__ == "Llama4TextExperts.forward":
        return ConvertedLlama4Experts
    if not (hasattr(forward, "__wrapped__") and hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return "the experts have a forward of their own"
    return "the experts are shared among ranks" if getattr(module, "_is_expert_parallel", False) else ConvertedExperts


def _mixin(module: nn.Module, role: str | None) -> type[Converted] | str:
    """The class that converts a module, or else why none can."""
    if getattr(module._parameters.get("down_proj"), "ndim", 0) == 3:
        return _experts_mixin(module)
    base = _linear_base(type(module))
    if base is None or type(module).forward is not base.forward or "forward" in vars(module):
        if (
            role == _ROUTER
            and getattr(module._parameters.get("weight"), "ndim", 0) == 2
            and "forward" not in vars(module)
        ):
            return ConvertedRouter
        if base is not None:
            return "the layer has a forward of its own"
        return "an embedding" if isinstance(module, nn.Embedding) else "not in a linear layer"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads the weight without calling the layer"
    if isinstance(module, nn.LazyLinear):
        return "the layer is lazy, and has not run yet"
    return ConvertedLinear if base is nn.Linear else ConvertedConv1D


def _reason(module: nn.Module, role: str | None) -> str:
    mixin = _mixin(module, role)
    return mixin if isinstance(mixin, str) else role or "not converted"


def _mix_in(module: nn.Module, mixin: type) -> None:
    original: type = type(module)
    if parametrize.is_parametrized(module):  # its class must stay outermost, to be removed again
        module.__class__ = type(
            original.__name__, (converted_class(original.__bases__[0], mixin),), dict(vars(original))
        )
    else:
        module.__class__ = converted_class(original, mixin)
    module.create_states()  # type: ignore[operator]


def _sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that lose most by quantization."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    found = {}
    for parent in model.modules():
        if hasattr(parent, "get_output_embeddings"):
            found[parent.get_output_embeddings()] = "the output head"  # type: ignore[operator]
        for name, child in parent.named_children():
            if (
                name in _HEAD_NAMES
                or (name == "output" and parent is model and embeddings)
                or id(child._parameters.get("weight")) in embeddings
            ):
                found[child] = "the output head"
            elif name in _ROUTER_NAMES or (name == "gate" and hasattr(parent, "experts")):
                found.update(dict.fromkeys(child.modules(), _ROUTER))
    return found


def _matching(argument: str, patterns: Patterns, model: nn.Module, owner: str = "convert") -> set[nn.Module]:
    check_type(argument, patterns, (str, list, tuple))
    matched: set[nn.Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        check_type(f"a pattern in {argument}", pattern, str)
        named = [m for name, m in model.named_modules(remove_duplicate=False) if fnmatch.fnmatchcase(name, pattern)]
        if not named:
            raise ArgumentError(f"{owner}: {argument} has the pattern {pattern!r}, which names no module")
        matched.update(inner for module in named for inner in module.modules())
    return matched


def shut_fast_paths(model: nn.Module) -> None:
    """In inference, those of PyTorch's encoder would bypass its layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def unquantized(model: nn.Module) -> dict[str, str]:
    """Every matrix among the parameters that `te.autocast` does not quantize, by name, with the reason."""
    sensitive = _sensitive_layers(model)
    covered = {id(p) for module in model.modules() if isinstance(module, QuantizingModule) for p in module.parameters()}
    return {
        name: _reason(module, sensitive.get(module))
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if (nn.parameter.is_lazy(parameter) or parameter.ndim >= 2)
        and (id(parameter) not in covered or isinstance(module, nn.Embedding))
    }


def convert(model: ModuleT, *, include: Patterns = (), exclude: Patterns = ()) -> ModuleT:
    """Makes a model's linear layers follow `te.autocast`, in place, and returns the model.

    Those are `nn.Linear`, and Hugging Face's `Conv1D` and stacked experts, of which each gets its own scales.
    A layer becomes a subclass of its own class and keeps its parameter objects. The output head and routers stay as
    they are. The logger "nybble" reports every matrix that was left, and `unquantized` returns that list.

    Args:
        include: Shell patterns of module names, to convert a head or router too.
        exclude: Shell patterns of modules to leave, with all that they contain. These win over `include`.
    """
    check_type("model", model, nn.Module)
    sensitive = _sensitive_layers(model)
    excluded = _matching("exclude", exclude, model)
    for name, module in model.named_modules():
        if module in excluded and isinstance(module, QuantizingModule):
            raise ArgumentError(f"convert: exclude names {name!r}, which already follows te.autocast")
    skipped = (sensitive.keys() - _matching("include", include, model)) | excluded
    for module in model.modules():
        if module not in skipped and not isinstance(module, QuantizingModule):
            mixin = _mixin(module, sensitive.get(module))
            if not isinstance(mixin, str):
                _mix_in(module, mixin)
    shut_fast_paths(model)
    if left := unquantized(model):
        logger.warning("nybble left unquantized: %s", ", ".join(f"{name} ({why})" for name, why in left.items()))
    return model
