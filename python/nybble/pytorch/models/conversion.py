"""`te.convert`: makes the linear layers of any PyTorch model follow `te.autocast`."""

from __future__ import annotations

import logging
from typing import TypeVar

from torch import nn

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.models.layer_kinds import Patterns, matching, mixin_for, sensitive_layers
from nybble.pytorch.models.mixins import mix_in
from nybble.pytorch.runtime.state_dict import QuantizingModule

ModuleT = TypeVar("ModuleT", bound=nn.Module)
logger = logging.getLogger("nybble")


def _reason(module: nn.Module, role: str | None) -> str:
    mixin = mixin_for(module, role)
    return mixin if isinstance(mixin, str) else role or "not converted"


def shut_fast_paths(model: nn.Module) -> None:
    """In inference, those of PyTorch's encoder would bypass its layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def unquantized(model: nn.Module) -> dict[str, str]:
    """Every matrix among the parameters that `te.autocast` does not quantize, by name, with the reason."""
    sensitive = sensitive_layers(model)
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
    sensitive = sensitive_layers(model)
    excluded = matching("exclude", exclude, model)
    for name, module in model.named_modules():
        if module in excluded and isinstance(module, QuantizingModule):
            raise ArgumentError(f"convert: exclude names {name!r}, which already follows te.autocast")
    skipped = (sensitive.keys() - matching("include", include, model)) | excluded
    for module in model.modules():
        if module not in skipped and not isinstance(module, QuantizingModule):
            mixin = mixin_for(module, sensitive.get(module))
            if not isinstance(mixin, str):
                mix_in(module, mixin)
                module.create_states()  # type: ignore[operator]
    shut_fast_paths(model)
    if left := unquantized(model):
        logger.warning("nybble left unquantized: %s", ", ".join(f"{name} ({why})" for name, why in left.items()))
    return model
