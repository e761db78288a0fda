"""Quantizes a checkpoint from file to file. Memory holds a few matrices, or with calibration one block."""

from __future__ import annotations

import dataclasses
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from nybble._arguments import dtype_name
from nybble.checkpoint.encodings import Setting
from nybble.checkpoint.export import Export, check_setting, why_ragged
from nybble.checkpoint.json_files import copy_json, write_json
from nybble.checkpoint.reader import Entry
from nybble.checkpoint.source import Source, mapped
from nybble.checkpoint.writer import ShardWriter, staged_folder
from nybble.errors import CheckpointError
from nybble.pytorch.models.packed import matrices
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.pytorch.ptq.choice import Choice, Request, left_out
from nybble.pytorch.ptq.model import ModelQuantizer

_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")


@dataclasses.dataclass
class Summary:
    """`left` gives the reason for each matrix that is not quantized."""

    choices: dict[str, Choice]
    left: dict[str, str]
    bytes_read: int
    bytes_written: int


def _plan(source: Source, request: Request, is_calibrated: bool) -> tuple[dict[str, Choice], dict[str, str]]:
    choices = request.choices(source.model, is_calibrated)
    for choice, name in {choice: name for name, choice in reversed(choices.items())}.items():
        check_setting(name, Setting(choice.weights, choice.activations, is_calibrated and choice.takes_input_scale))
    refused: dict[str, str] = {}
    for name, choice in list(choices.items()):
        views = matrices(source.model.get_submodule(name))
        reasons = [why_ragged(choice.weights, view.shape[-1]) for view in views.values()]
        if reason := "transformers rearranges it" if source.is_rearranged(name) else next(filter(None, reasons), None):
            refused |= {f"{name}.{weight}": reason for weight in views}
            del choices[name]
    left = left_out(source.model, choices) | refused
    if not choices:
        examples = ", ".join(f"{name} ({why})" for name, why in list(left.items())[:4])
        raise CheckpointError(f"no layer of {source.folder} would be quantized: {examples}")
    return choices, left


def _tied_to(source: Source, layer: str) -> list[str]:
    weight = f"{layer}.weight"
    return [other for pair in source.ties.items() if weight in pair for other in pair if other != weight]


def _file_name(source: Source, weight: str, shared: Entry) -> str:
    """For one of a tied pair. A file holds the two as one tensor, usually under its name for the embedding."""
    return weight if weight in source.ties or shared.name in source.ties else shared.name


def _plain_entries(source: Source, packed: dict[str, list[Entry]]) -> list[Entry]:
    """What is copied. When one of a tied pair is packed, the other gets a tensor under its own name."""
    taken = {entry.name for own in packed.values() for entry in own}
    plain = {name: entry for name, entry in source.tensors.items() if name not in taken}
    for name, own in packed.items():
        for other in _tied_to(source, name):
            if other.removesuffix(".weight") not in packed:
                key = _file_name(source, other, own[0])
                plain.setdefault(key, dataclasses.replace(own[0], name=key))
    return list(plain.values())


def _blocks(module: nn.Module, prefix: str = "") -> list[str]:
    """The members of the outermost lists."""
    if isinstance(module, nn.ModuleList):
        return [prefix + name for name, _ in module.named_children()]
    return [block for name, child in module.named_children() for block in _blocks(child, f"{prefix}{name}.")]


def _fill_on_demand(source: Source, device: torch.device) -> None:
    """Makes each block read its weights before it runs, and drop them afterwards."""

    def fill(keys: list[str], *_: object) -> None:
        source.fill(keys, device)

    def drop(block: nn.Module, *_: object) -> None:
        block.to("meta")

    rest = dict.fromkeys(source.model.state_dict())
    for name in _blocks(source.model):
        block, keys = source.model.get_submodule(name), [key for key in rest if key.startswith(f"{name}.")]
        block.register_forward_pre_hook(functools.partial(fill, keys))
        block.register_forward_hook(drop)
        for key in keys:
            del rest[key]
    source.fill(list(rest), device)
    for module in source.model.modules():
        module._buffers.update({name: x.to(device) for name, x in module.named_buffers(recurse=False)})


def _check_target(source: Source, target: Path) -> None:
    holders = {source.folder.resolve(), *(entry.path.resolve().parent for entry in source.tensors.values())}
    if target.is_dir() and any(target.samefile(holder) for holder in holders):
        raise CheckpointError(f"{target} holds the input, which is never overwritten; choose another folder")


def _copy_companions(source: Path, target: Path) -> None:
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern)}:
        if path.is_file() and not path.name.endswith(".index.json") and not path.name.startswith("."):
            (copy_json if path.suffix == ".json" else shutil.copyfile)(path, target / path.name)


def quantize_checkpoint(
    source: Source,
    target: Path,
    request: Request,
    *,
    calibration: torch.Tensor | None = None,
    device: str = "cpu",
    overwrite: bool = False,
    shard_bytes: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Summary:
    """Writes `source` as compressed-tensors, with its tokenizer and config, whole or not at all. It uses `source` up.

    Args:
        calibration: Token ids, for a `source` that is runnable.
        device: Where calibration runs the model.
        shard_bytes: By default 0.2 GB, growing to 2 GB for large models.
        progress: Is told how many bytes of the input are done, and how many there are.
    """
    _check_target(source, target)
    choices, left = _plan(source, request, calibration is not None)
    entries = {name: source.entries(name) for name in choices}
    for entry in (entry for own in entries.values() for entry in own):
        dtype_name(entry.name, entry.dtype)
    untied = {name for name in choices if _tied_to(source, name)}
    plain = _plain_entries(source, entries)
    total, done = sum(entry.nbytes for own in (plain, *entries.values()) for entry in own), 0
    # A shard waits in memory. The allocator reuses that of a small one, whose page faults would double the time.
    export, shard_bytes = Export(), shard_bytes or min(max(total // 200, 2 * 10**8), 2 * 10**9)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress(done, total)

    def write(name: str, weights: dict[str, PackedWeight]) -> None:
        files = [_file_name(source, f"{name}.weight", each) if name in untied else each.name for each in entries[name]]
        parts = export.matrices(name, source.model.get_submodule(name), weights, files)
        for key, tensor in export.tensors(parts).items():
            shards.add(key, tensor.cpu())
        advance(sum(entry.nbytes for entry in entries[name]))

    with staged_folder(target, overwrite=overwrite) as folder, ShardWriter(folder, shard_bytes) as shards:
        _copy_companions(source.folder, folder)
        quantizer = ModelQuantizer(source.model, choices, write, source.matrices)
        if calibration is None:
            quantizer.run()
        else:
            _fill_on_demand(source, torch.device(device))
            quantizer.run_calibrated(calibration, torch.device(device), request.gptq)
        for entry in plain:
            shards.add(entry.name, mapped(entry))
            advance(entry.nbytes)
        names = [entry.name for entry in plain if len(entry.shape) >= 2 and not entry.name.endswith("bias")]
        changes = {"quantization_config": export.config([*names, *left])}
        write_json(folder / "config.json", source.config | ({"tie_word_embeddings": False} if untied else {}) | changes)
    return Summary(choices, left, sum(entry.nbytes for entry in source.tensors.values()), shards.nbytes)
