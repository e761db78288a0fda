"""Has transformers build a model and load it, with packed layers swapped in before any weight is read."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble.checkpoint.building import checked_class, from_cleaned, model_config, model_dtype
from nybble.checkpoint.contents import Contents, sort_contents
from nybble.checkpoint.dialects import Quantization
from nybble.checkpoint.json_files import read_json
from nybble.checkpoint.reader import Checkpoint, read_config
from nybble.checkpoint.saving import save_pretrained
from nybble.checkpoint.stored import stem_of
from nybble.errors import ArgumentError, CheckpointError
from nybble.pytorch.models.packed import pack, untie

_METHOD = "nybble"
_OPTIONS = {"dtype", "attn_implementation", "generation_config", "use_kernels", "low_cpu_mem_usage"}
_OPTIONS |= {"device_map", "max_memory", "offload_folder", "offload_buffers"}


@dataclasses.dataclass
class _Unread:
    """Stands for a tensor as a slice of safetensors does: transformers indexes it when its turn comes."""

    read: Callable[[], torch.Tensor]
    is_floating: bool

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read()[index]

    def is_floating_point(self) -> bool:
        return self.is_floating


@register_quantization_config(_METHOD)
class _Request(QuantizationConfigMixin):
    """Carries a function to `_Quantizer`, through transformers' copies of the config."""

    def __init__(self, prepare: Callable[[Any], None] | None) -> None:
        self.quant_method: Any = _METHOD
        self.prepare = prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    def __init__(self, quantization_config: _Request, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        request: Any = self.quantization_config
        request.prepare(model)
        request.prepare = None

    def is_serializable(self) -> bool:
        return False  # by transformers; the model gets a `save_pretrained` of its own

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _pack_placeholders(model: Any, contents: Contents) -> None:
    for name, weights in contents.packed.items():
        layer = model.get_submodule(name)
        try:
            pack(layer, **{weight: assembly.placeholder() for weight, assembly in weights.items()})
        except ArgumentError as error:
            raise CheckpointError(f"{name} is only partly quantized: {error}") from None
        # transformers' initialiser is what fills buffers that no file holds, such as the scale of Gemma's embedding.
        layer._is_hf_initialized = not layer._non_persistent_buffers_set
    untie(model)


def _check_complete(model: Any, report: dict[str, Any], is_quantized: bool, has_own_head: bool) -> None:
    def counts(name: str) -> bool:
        return has_own_head or name.startswith(f"{model.base_model_prefix}.")

    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} has shape {list(stored)}, expected {list(expected)}")
    for name in filter(counts, sorted(report["missing_keys"])):
        raise CheckpointError(f"{name} is missing")
    for name in filter(counts, sorted(report["unexpected_keys"]) if is_quantized else ()):
        raise CheckpointError(f"{name} has no place in a {type(model).__name__} of this config")


def load(
    folder: Path, model_class: Any, rounds_inputs: bool, to_fnuz: bool, trust_remote_code: bool, **options: Any
) -> Any:
    """See `te.from_pretrained`."""
    content = read_config(folder)
    quantization = Quantization.take_from(content, folder)
    tensors = Checkpoint(folder)
    config = model_config(folder, content, trust_remote_code)
    for name in options.keys() - _OPTIONS:
        if not hasattr(config, name):
            raise ArgumentError(f"from_pretrained: {name} is neither a supported argument nor a field of the config")
        setattr(config, name, options.pop(name))
    if options.get("dtype") in (None, "auto"):
        options["dtype"] = model_dtype(config, tensors)
    if (file := folder / "generation_config.json").exists() and "generation_config" not in options:
        options["generation_config"] = from_cleaned(
            transformers.GenerationConfig.from_pretrained, file, read_json(file)
        )

    state = {name: _Unread(entry.read, entry.dtype.is_floating_point) for name, entry in tensors.items()}
    sorted_contents: list[Contents] = []

    def prepare(model: Any) -> None:
        with torch.device("cpu"):
            contents = sort_contents(model, tensors, quantization, rounds_inputs, to_fnuz)
        _pack_placeholders(model, contents)
        for name in state.keys() - contents.plain.keys():
            del state[name]
        state.update({name: _Unread(read, False) for name, read in contents.readers().items()})
        sorted_contents.append(contents)

    is_quantized = quantization.dialect is not None or any(map(stem_of, tensors.values()))
    if is_quantized:
        options["quantization_config"] = _Request(prepare)
    kind = checked_class(tensors, config, trust_remote_code, model_class)
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    _check_complete(
        model, report, is_quantized, model_class is None or type(model).__name__ in (config.architectures or ())
    )
    if is_quantized:
        del model.config.quantization_config
        if quantization.main is not None:
            model.config.quantization_config = copy.deepcopy(quantization.main)
        model.save_pretrained = functools.partial(save_pretrained, model, sorted_contents[0], quantization)
    return model
