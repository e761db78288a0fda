"""`te.convert`: makes the linear layers of any PyTorch model follow `te.autocast`."""

from __future__ import annotations

import fnmatch
import functools
import logging
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.function import linear
from nybble.pytorch.module import QuantizingModule
from nybble.pytorch.state import LayerState

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Patterns = str | Sequence[str]

_HEAD_NAMES = frozenset({"lm_head", "head", "embed_out"})
_ROUTER_NAMES = frozenset({"router", "shared_expert_gate"})

logger = logging.getLogger("nybble")


class Converted(QuantizingModule):
    """Mixed in ahead of a layer's own class."""

    original_class: type[nn.Module]
    stores_transpose: bool
    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._nybble_states = {"": LayerState()}

    def forward(self, input: torch.Tensor, is_first_microbatch: bool | None = None) -> torch.Tensor:
        weight = self.weight.t() if self.stores_transpose else self.weight
        return linear(self._nybble_states[""], self.training, input, weight, self.bias, is_first_microbatch)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_converted, (self.original_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def _conv1d_class() -> type[nn.Module] | None:
    """Hugging Face's Conv1D, a linear layer that stores [in, out]. A model that has one has imported it."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _linear_base(kind: type[nn.Module]) -> type[nn.Module] | None:
    return next((base for base in (nn.Linear, _conv1d_class()) if base is not None and issubclass(kind, base)), None)


@functools.cache
def _converted_class(original: type[nn.Module]) -> type[Converted]:
    fields = {"original_class": original, "stores_transpose": _linear_base(original) is not nn.Linear}
    return type(f"Quantized{original.__name__}", (Converted, original), {**fields, "__module__": __name__})


def _new_converted(original: type) -> Converted:
    return object.__new__(_converted_class(original))


def _obstacle(module: nn.Module) -> str | None:
    """Why a module cannot be converted, if it cannot."""
    base = _linear_base(type(module))
    if base is None:
        return "an embedding" if isinstance(module, nn.Embedding) else "not in a linear layer"
    if type(module).forward is not base.forward or "forward" in vars(module):
        return "the layer has a forward of its own"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads the weight without calling the layer"
    if isinstance(module, nn.LazyLinear):
        return "the layer is lazy, and has not run yet"
    return None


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
                found.update(dict.fromkeys(child.modules(), "a router"))
    return found


def _matching(argument: str, patterns: Patterns, model: nn.Module) -> set[nn.Module]:
    check_type(argument, patterns, (str, list, tuple))
    matched: set[nn.Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        check_type(f"a pattern in {argument}", pattern, str)
        named = [m for name, m in model.named_modules(remove_duplicate=False) if fnmatch.fnmatchcase(name, pattern)]
        if not named:
            raise ArgumentError(f"convert: {argument} has the pattern {pattern!r}, which names no module")
        matched.update(inner for module in named for inner in module.modules())
    return matched


def unquantized(model: nn.Module) -> dict[str, str]:
    """Every matrix among the parameters that `te.autocast` does not quantize, by name, with the reason."""
    sensitive = _sensitive_layers(model)
    covered = {id(p) for module in model.modules() if isinstance(module, QuantizingModule) for p in module.parameters()}
    return {
        name: _obstacle(module) or sensitive.get(module, "not converted")
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if (nn.parameter.is_lazy(parameter) or parameter.ndim >= 2)
        and (id(parameter) not in covered or isinstance(module, nn.Embedding))
    }


def convert(model: ModuleT, *, include: Patterns = (), exclude: Patterns = ()) -> ModuleT:
    """Makes each `nn.Linear` and Hugging Face `Conv1D` follow `te.autocast`, in place, and returns the model.

    A layer becomes a subclass of its own class and keeps its parameter objects. The output head and routers stay as
    they are. The logger "nybble" reports every matrix that was left, and `unquantized` returns that list.

    Args:
        include: Shell patterns of module names, to convert a head or router too.
        exclude: Shell patterns of modules to leave, with all that they contain. These win over `include`.
    """
    check_type("model", model, nn.Module)
    skipped = (_sensitive_layers(model).keys() - _matching("include", include, model)) | _matching(
        "exclude", exclude, model
    )
    for module in model.modules():
        if module not in skipped and not isinstance(module, QuantizingModule) and _obstacle(module) is None:
            original: type = type(module)
            if parametrize.is_parametrized(module):  # its class must stay outermost, to be removed again
                module.__class__ = type(
                    original.__name__, (_converted_class(original.__bases__[0]),), dict(vars(original))
                )
            else:
                module.__class__ = _converted_class(original)
            module._nybble_states = {"": LayerState()}  # type: ignore[assignment]
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # shuts its inference fast path, which would bypass the layers
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    if left := unquantized(model):
        logger.warning("nybble left unquantized: %s", ", ".join(f"{name} ({why})" for name, why in left.items()))
    return model
