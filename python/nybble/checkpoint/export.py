"""Packed layers as compressed-tensors: a module for each matrix, in the forms that vLLM and transformers take."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from nybble import schemes
from nybble._arguments import check_type
from nybble.checkpoint.compressed_tensors import config_for
from nybble.checkpoint.encodings import Setting, tensors_for
from nybble.errors import CheckpointError
from nybble.fitting import fit
from nybble.pytorch.models.packed import (
    HALVES,
    Packed,
    PackedEmbedding,
    PackedRouter,
    kind_of,
    packed_weights,
    split_gate,
    untie,
)
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.pytorch.module.base import LinearBase
from nybble.pytorch.ptq.choice import fused_groups
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor


def scheme_name(scheme: Scheme) -> str:
    """A file does not say by which rule its scales were chosen, so that is left out."""
    for name in schemes.SCHEMES:
        named = schemes.scheme(name)
        if (named.format, named.block, named.scale_format) == (scheme.format, scheme.block, scheme.scale_format):
            return name
    block = scheme.block if isinstance(scheme.block, str) else "x".join(map(str, scheme.block))
    return f"{scheme.format}/{block}"


def file_scheme(scheme: Scheme) -> Scheme:
    """Only float scales cover squares in a file. Others are repeated for each row, which changes no value."""
    is_square = not isinstance(scheme.block, str) and scheme.scale_format != "float32"
    return scheme.replace(block=(1, scheme.block[1])) if is_square else scheme


def check_setting(name: str, setting: Setting) -> None:
    """Refuses what compressed-tensors cannot say."""
    try:
        config_for({name: dataclasses.replace(setting, weights=file_scheme(setting.weights))}, ())
    except CheckpointError as error:
        raise CheckpointError(f"{name}: {error}") from None
    if setting.activations is not None and setting.activations.global_scope != "none" and not setting.is_static:
        raise CheckpointError(f"{name}: a file holds a fixed scale for nvfp4 activations, so they need calibration")


def why_ragged(scheme: Scheme, columns: int) -> str | None:
    """Other readers take only whole blocks along a row."""
    if isinstance(scheme.block, str) or file_scheme(scheme).block[0] != 1 or columns % scheme.block[1] == 0:
        return None
    return f"its {columns} inputs are not whole blocks of {scheme.block[1]}"


def _in_rows(q: QuantizedTensor) -> QuantizedTensor:
    scheme = file_scheme(q.scheme)
    if scheme == q.scheme:
        return q
    scales = q.scales.repeat_interleave(q.scheme.block[0], dim=-2)[..., : q.shape[-2], :]
    return dataclasses.replace(q, scheme=scheme, scales=scales.contiguous())


def _experts(weight: PackedWeight) -> list[PackedWeight]:
    q = _in_rows(weight.values)
    if q.scheme.block == "row" and q.shape[1] > 1 and bool((q.scales == q.scales[:, :1]).all()):
        q = dataclasses.replace(q, scheme=q.scheme.replace(block="tensor"), scales=q.scales[:, :1])

    def own(x: Tensor | None, expert: int) -> Tensor | None:
        return None if x is None else x.expand(q.shape[0])[expert]

    return [
        dataclasses.replace(
            weight,
            values=dataclasses.replace(
                q, data=q.data[e], scales=q.scales[e], shape=q.shape[1:], stored_global=own(q.stored_global, e)
            ),
            input_scale=own(weight.input_scale, e),
        )
        for e in range(q.shape[0])
    ]


def _are_plain_experts(scheme: Scheme) -> bool:
    """transformers 5.27 drops experts' global scales without a word, and fails on blocks of FP8."""
    return isinstance(scheme.block, str) or (scheme.format, scheme.scale_format) == ("e2m1", "e8m0")


def _listed(names: Collection[str]) -> str:
    return f"{next(iter(names))} and {len(names) - 1} more" if len(names) > 1 else next(iter(names))


class Export:
    """Collects the settings of what it turns into tensors, and what a reader of the file should be told."""

    def __init__(self) -> None:
        self._settings: dict[str, Setting] = {}
        self._aliases: dict[str, Setting] = {}  # transformers goes by its model's names, and vLLM by the file's
        self._globals: dict[str, float] = {}
        self._others: set[str] = set()
        self._notes: dict[str, list[str]] = {}

    def _note(self, text: str, name: str) -> None:
        self._notes.setdefault(text, []).append(name)

    def matrices(
        self, name: str, layer: nn.Module, weights: Mapping[str, PackedWeight], file_names: Collection[str]
    ) -> dict[str, PackedWeight]:
        """Each matrix of a layer, by its module's name in the file.

        Args:
            file_names: Of the layer's weights in a file that is not quantized.
        """
        if "weight" in weights:
            stem, weight = next(iter(file_names)).removesuffix(".weight"), weights["weight"]
            kind = layer.mixin if isinstance(layer, Packed) else kind_of(layer)
            if kind in (PackedEmbedding, PackedRouter):
                self._others |= {name, stem}
            if kind is PackedRouter:
                self._note("only nybble reads quantized routers; transformers drops their scales", name)
            elif kind is not PackedEmbedding and not isinstance(layer, nn.Linear):
                self._note("only nybble reads quantized Conv1D layers", name)
            self._aliases[name] = Setting.of(weight := dataclasses.replace(weight, values=_in_rows(weight.values)))
            return {stem: weight}
        from nybble.checkpoint.naming import EXPERT, PROJECTIONS

        apart = [found for file in file_names if (found := EXPERT.fullmatch(file.removesuffix(".weight")))]
        are_linear = not hasattr(layer, "has_gate")  # for these files, transformers makes Llama 4's so
        if not (apart or are_linear):
            self._note("transformers reads no quantized experts of this model, whose files stack them", name)
        elif apart and not _are_plain_experts(next(iter(weights.values())).values.scheme):
            self._note("transformers misreads experts in any scheme but mxfp4, fp8 and fp8_row", name)
        holder, spelling = apart[0][1] if apart else name, {PROJECTIONS.get(m[3], m[3]): m[3] for m in apart}
        parts = {
            (expert, projection): part
            for weight_name, weight in weights.items()
            for expert, matrix in enumerate(_experts(weight))
            for projection, part in self._halves(name, layer, weight_name, matrix).items()
        }
        # vLLM asks about all the experts by these names of the first, whatever the file's are.
        self._aliases |= {f"{holder}.0.{own}": Setting.of(part) for (expert, own), part in parts.items() if expert == 0}
        return {f"{holder}.{expert}.{spelling.get(own, own)}": part for (expert, own), part in parts.items()}

    def _halves(self, name: str, layer: nn.Module, weight_name: str, weight: PackedWeight) -> dict[str, PackedWeight]:
        if weight_name != "gate_up_proj":
            return {weight_name: weight}
        q = weight.values
        shape, across = (q.shape[0] // 2, q.shape[1]), 1 if isinstance(q.scheme.block, str) else q.scheme.block[0]
        if across != 1 and (shape[0] % across or not getattr(layer, "is_concatenated", True)):
            self._note("requantized, because blocks spanned the gate and up halves that a file holds apart", name)
            halves = [fit(x[0], q.scheme) for x in split_gate(layer, q.dequantize()[None])]
        else:
            scales = [q.scales[None]] * 2 if q.scheme.block == "tensor" else split_gate(layer, q.scales[None])
            halves = [
                dataclasses.replace(q, data=data[0].contiguous(), scales=own[0].contiguous(), shape=shape)
                for data, own in zip(split_gate(layer, q.data[None]), scales, strict=True)
            ]
        return {half: dataclasses.replace(weight, values=x) for half, x in zip(HALVES, halves, strict=True)}

    def with_shared_scales(self, matrices: dict[str, PackedWeight]) -> dict[str, PackedWeight]:
        """Requantizes those whose global scale is not the largest of their fused group."""
        shared = dict(matrices)
        for stem, group in fused_groups(matrices).items():
            q = matrices[stem].values
            peers = [matrices[other].values for other in group]
            if q.stored_global is None or any((p.scheme, p.global_form) != (q.scheme, q.global_form) for p in peers):
                continue
            largest: Any = max(peers, key=lambda peer: float(peer.global_scale))  # type: ignore[arg-type]
            if float(largest.stored_global) != float(q.stored_global):
                amax = float(largest.global_scale) * 6 * (q.scheme.scale_max or 448)
                values = fit(q.dequantize(), q.scheme.replace(four_over_six="off"), shared_amax=amax)
                values = dataclasses.replace(largest, data=values.data, scales=values.scales, shape=q.shape)
                shared[stem] = dataclasses.replace(matrices[stem], values=values)
                self._note(
                    "requantized, because vLLM needs one global scale in layers that it fuses; "
                    "share_scales=False keeps the codes",
                    stem,
                )
        return shared

    def tensors(self, matrices: Mapping[str, PackedWeight]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for stem, weight in matrices.items():
            q, setting = weight.values, Setting.of(weight)
            if setting not in self._settings.values():
                check_setting(stem, setting)
            self._settings[stem] = setting
            found |= tensors_for(stem, weight)
            if q.stored_global is not None:
                self._globals[stem] = float(q.stored_global)
            if why_ragged(q.scheme, q.shape[1]):
                self._note("only nybble reads layers whose inputs are not whole blocks", stem)
            if q.scheme.scale_format == "float32" and q.scheme.block[0] == 1:
                self._note("vLLM reads FP8 weights by tensor, row or square block, but not in runs along a row", stem)
        return found

    def config(self, plain_names: Iterable[str]) -> dict[str, Any]:
        """The `quantization_config`. It also gives the warnings.

        Args:
            plain_names: Of the matrices that are not quantized, both in the file and in the model.
        """
        for stem, group in fused_groups(self._settings).items():
            if len({self._settings[other] for other in group}) > 1:
                self._note("vLLM fuses these with their siblings, and refuses different schemes among them", stem)
            elif len({self._globals.get(other) for other in group}) > 1:
                self._note("these keep their own global scales, so vLLM, which fuses them, will be wrong", stem)
        ignore = dict.fromkeys(name.removesuffix(".weight") for name in plain_names)
        for stem, group in fused_groups([*self._settings, *ignore]).items():
            if stem in self._settings and any(other in ignore for other in group):
                self._note("vLLM fuses these with their siblings, and refuses different schemes among them", stem)
        for text, names in self._notes.items():
            warnings.warn(f"{_listed(dict.fromkeys(names))}: {text}", stacklevel=2)
        return config_for(self._settings | self._aliases, ignore, self._others)


def _file_names(model: Any, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    empty = {name: torch.empty(x.shape, device="meta") for name, x in tensors.items()}
    return dict(revert_weight_conversion(model, empty))


def _drop_packed_buffers(state: dict[str, Tensor], layer: str, weights: Mapping[str, PackedWeight]) -> None:
    """They are saved from the model, so a `state_dict` that was passed in must agree with it."""
    for name, weight in weights.items():
        for part, own in weight.parts().items():
            given = state.pop(key := f"{layer}.{name}_{part}", None)
            if given is not None and (own is None or not own.equal(given.to(own.device))):
                raise CheckpointError(f"save_pretrained: state_dict has another {key} than the model; load it first")


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *,
    share_scales: bool = True,
    **options: Any,
) -> None:
    """The `save_pretrained` of a model from `te.quantize_weights`.

    Args:
        share_scales: Requantizes, with a warning, layers that vLLM fuses but whose global scales differ.
    """
    from nybble.checkpoint import saving
    from nybble.checkpoint.contents import Contents
    from nybble.checkpoint.dialects import Quantization

    check_type("share_scales", share_scales, bool)
    unquantized = Quantization(None, None, None, {})
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict, **options)
        return
    untie(model)  # it may hold what was quantized, and not know
    export, state = Export(), dict(state_dict or model.state_dict())
    layers = {name: layer for name, layer in model.named_modules() if packed_weights(layer)}
    matrices: dict[str, PackedWeight] = {}
    for name, layer in layers.items():
        if name.endswith(".base_layer"):
            raise CheckpointError(f"save_pretrained: {name} is wrapped by an adapter. Save the peft model instead")
        if isinstance(layer, LinearBase):
            raise CheckpointError(f"save_pretrained: transformers cannot build {name}, a te. layer; save state_dict()")
        weights = packed_weights(layer)
        originals = {"gate_up_proj" if weight in HALVES and "gate_proj" in weights else weight for weight in weights}
        files = _file_names(model, {f"{name}.{weight}": getattr(layer, weight) for weight in originals})
        if "weight" in weights and [x.shape for x in files.values()] != [layer.weight.shape]:
            raise CheckpointError(f"{name}: transformers rearranges this weight, which nybble cannot do to codes")
        matrices |= export.matrices(name, layer, weights, files)
        _drop_packed_buffers(state, name, weights)
    tensors = export.tensors(export.with_shared_scales(matrices) if share_scales else matrices)
    plain = {name: x for name, x in state.items() if x.ndim >= 2 and not name.endswith("bias")}
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, model.config, "__dict__", dict(vars(model.config)))
        model.config.quantization_config = export.config([*_file_names(model, plain), *plain])
        contents = Contents({name: {} for name in layers}, {}, tensors)
        saving.save_pretrained(model, contents, unquantized, save_directory, is_main_process, state, **options)
