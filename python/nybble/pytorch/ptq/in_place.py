"""`te.quantize_weights`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from nybble._arguments import check_type, dtype_name
from nybble.errors import ArgumentError
from nybble.pytorch.models.conversion import shut_fast_paths
from nybble.pytorch.models.layer_kinds import Patterns
from nybble.pytorch.models.packed import Packed, matrices, pack, untie
from nybble.pytorch.models.packed_saving import save_pretrained
from nybble.pytorch.ptq.calibration import Batch
from nybble.pytorch.ptq.choice import Activations, Request, Weights, left_out
from nybble.pytorch.ptq.model import ModelQuantizer

ModuleT = TypeVar("ModuleT", bound=nn.Module)

logger = logging.getLogger("nybble")


def _check_matrices(model: nn.Module, name: str) -> None:
    for weight, x in matrices(model.get_submodule(name)).items():
        dtype_name(f"{name}.{weight}", x.dtype)
        if x.is_meta:
            raise ArgumentError(f"quantize_weights: {name}.{weight} is on the meta device, expected one with values")


def quantize_weights(
    model: ModuleT,
    scheme: Weights | Mapping[str, Weights],
    *,
    activations: Activations | Mapping[str, Activations] = False,
    calibration: Batch | None = None,
    search: bool | None = None,
    gptq: bool = False,
    as_trained: bool | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
) -> ModuleT:
    """Replaces the weights of a model's linear layers by codes and scales, in place, and returns the model.

    The layers are nybble's own and those of `te.convert`. Embeddings, the output head and routers stay unless a pattern
    names them, and the logger "nybble" reports every matrix that was left. The `save_pretrained` of a Hugging Face
    model that holds any of those layers writes compressed-tensors. A layer that is packed already stays, and must have
    the scheme that is asked for.

    Args:
        scheme: A name, a `Scheme`, the `Recipe` that the model was trained under, or a dict from shell patterns of
            module names to those or to None. A pattern covers all that its modules contain, and the one that spells
            out the most characters wins. It covers the head only by naming it: "lm_head" does, and "*" does not.
        activations: Rounds each layer's input too: True for the usual partner of its weights' scheme, a scheme, or a
            dict of those. A scale that spans the input is fixed by `calibration`, or else taken from each input.
        calibration: One batch of real inputs: a tensor such as token ids, a list of tensors to concatenate, or a dict
            of keyword arguments. The search then weighs errors by it. A warning names what it never reaches.
        search: Whether each block's scale is the one with the least error. By default it is, for 4-bit weights.
        gptq: Lets each column make up for the errors of others on the calibration data.
        as_trained: Keeps the very codes that training multiplied: no search, and no scale shared among q, k and v. It
            is the default for a recipe, for nybble's own layers, and for those that went through `te.convert`.
        include: Shell patterns of module names, to quantize an embedding, head or router too.
        exclude: Shell patterns of modules to leave, with all that they contain. These win over all others.
    """
    check_type("model", model, nn.Module)
    request = Request(scheme, activations, include, exclude, search, gptq, as_trained)
    choices = request.choices(model, is_calibrated=calibration is not None)
    for name in choices:
        _check_matrices(model, name)
    left = left_out(model, choices)
    shut_fast_paths(model)
    quantizer = ModelQuantizer(model, choices, lambda name, weights: pack(model.get_submodule(name), **weights))
    try:
        if calibration is None:
            quantizer.run()
        elif choices:
            quantizer.run_calibrated(calibration, next(model.parameters(), torch.empty(0)).device, gptq)
    finally:  # after an error too, or else transformers would save the layers that are packed as junk
        _adopt([model.get_submodule(name) for name in choices], model)
    if left:
        logger.warning("nybble left unquantized: %s", ", ".join(f"{name} ({why})" for name, why in left.items()))
    return model


def _adopt(layers: list[nn.Module], root: nn.Module) -> None:
    """Tells the models in `root` that hold one of these layers packed, in a way that pickling keeps. A wrapper such as
    peft's only forwards the attributes of one, and keeps its own way."""
    packed = {layer for layer in layers if isinstance(layer, Packed)}
    for model in root.modules():
        if "all_tied_weights_keys" in vars(model) and not packed.isdisjoint(model.modules()):
            untie(model)
            vars(model)["save_pretrained"] = functools.partial(save_pretrained, model)
