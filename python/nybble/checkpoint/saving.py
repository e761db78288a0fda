"""Saves a model from `te.from_pretrained` in the dialect that it came in, with the same codes and scales."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.versions import require_version

from nybble.checkpoint.contents import Contents
from nybble.checkpoint.dialects import SIDE_FILE, Quantization
from nybble.checkpoint.json_files import write_json
from nybble.checkpoint.reader import INDEX, WEIGHTS, Checkpoint
from nybble.checkpoint.writer import ShardWriter, staged_folder
from nybble.errors import ArgumentError, CheckpointError
from nybble.pytorch.models.packed import Packed

require_version("transformers>=5.24", "Earlier releases do not check the shapes and types of a quantized model.")


def _tensors(model: Any, contents: Contents, state: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    packed = {name for name, module in model.named_modules() if isinstance(module, Packed)}
    for name in sorted(packed ^ contents.packed.keys()):
        raise ArgumentError(f"save_pretrained: {name} has been replaced or wrapped since the model was loaded")
    for name in (name for name, x in state.items() if x.is_meta):
        raise ArgumentError(f"save_pretrained: {name} is offloaded or on the meta device")
    for module, weights in contents.packed.items():
        for name, assembly in weights.items():
            for part in assembly.parts():
                yield from assembly.as_stored(part, state.pop(f"{module}.{name}_{part}")).items()
    yield from contents.carried.items()
    yield from revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model)).items()


def _check_source_survives(model: Any, staged: Path, target: Path) -> None:
    """The folder that a model came from may hold the only copy of its 16-bit weights, or of a draft head."""
    source = Path(model.name_or_path)
    if not (model.name_or_path and source.is_dir() and target.is_dir() and target.samefile(source)):
        return
    advice = f"save_pretrained: the model came from {target}, so choose another folder"
    if not any((source / file).is_file() for file in (WEIGHTS, INDEX)):
        if (source / "config.json").exists():
            raise CheckpointError(f"{advice}: its config.json would no longer fit the weights there")
        return
    saved = Checkpoint(staged)
    for name, entry in Checkpoint(source).items():
        if name not in model.all_tied_weights_keys and (name not in saved or saved[name].nbytes < entry.nbytes):
            raise CheckpointError(f"{advice}: {name} would be lost or rounded")


def save_pretrained(
    model: Any,
    contents: Contents,
    quantization: Quantization,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, torch.Tensor] | None = None,
    *,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = True,
    **options: Any,
) -> None:
    """As in transformers, it replaces a model that is in the folder and leaves other files. It does so all at once."""
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict, **options)
        return
    for name in options:
        raise ArgumentError(f"save_pretrained: a packed model does not take {name}")
    if not safe_serialization:
        raise ArgumentError("save_pretrained: safe_serialization is False, but a packed model is never pickled")
    if not is_main_process:
        return
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    with staged_folder(save_directory, overwrite=True) as folder:
        with ShardWriter(folder, convert_file_size_to_int(max_shard_size)) as shards:
            for name, tensor in _tensors(model, contents, dict(state_dict or model.state_dict())):
                shards.add(name, tensor)
        _check_source_survives(model, folder, Path(save_directory))
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        if quantization.side is not None:
            write_json(folder / SIDE_FILE, quantization.side)
