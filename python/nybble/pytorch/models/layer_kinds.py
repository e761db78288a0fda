"""Tells what each module of a model is: which class converts it, and whether it is a head or a router."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

from torch import nn

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.models.converted import (
    Converted,
    ConvertedConv1D,
    ConvertedExperts,
    ConvertedLinear,
    ConvertedLlama4Experts,
    ConvertedRouter,
    conv1d_class,
)

Patterns = str | Sequence[str]

_HEAD_NAMES = frozenset({"lm_head", "head", "embed_out"})
_ROUTER = "a router"
_ROUTER_NAMES = frozenset({"router", "shared_expert_gate"})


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


def mixin_for(module: nn.Module, role: str | None) -> type[Converted] | str:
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


def sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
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


def matching(argument: str, patterns: Patterns, model: nn.Module, owner: str = "convert") -> set[nn.Module]:
    check_type(argument, patterns, (str, list, tuple))
    matched: set[nn.Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        check_type(f"a pattern in {argument}", pattern, str)
        named = [m for name, m in model.named_modules(remove_duplicate=False) if fnmatch.fnmatchcase(name, pattern)]
        if not named:
            raise ArgumentError(f"{owner}: {argument} has the pattern {pattern!r}, which names no module")
        matched.update(inner for module in named for inner in module.modules())
    return matched
