"""Writes a model's folder whole or not at all.

with staged_folder(out) as folder, ShardWriter(folder) as shards:
    shards.add(name, tensor)
    write_json(folder / "config.json", config)
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from nybble._core import __version__
from nybble.checkpoint.json_files import write_json
from nybble.checkpoint.reader import DTYPES, INDEX, WEIGHTS, bytes_of
from nybble.errors import CheckpointError

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MODEL_FILES = ("config.json", "hf_quant_config.json", INDEX, WEIGHTS, "model-*-of-*.safetensors")


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """One safetensors file. Wider types come first, so that every tensor is aligned.

    The safetensors package refuses tensors that share memory, as the experts of a stack do.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "nybble": __version__}}
    end = 0
    for name, x in ordered:
        header[name] = {"dtype": _DTYPE_NAMES[x.dtype], "shape": list(x.shape), "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, x in ordered:
            file.write(bytes_of(x.cpu().contiguous()))


class ShardWriter:
    """Holds tensors until they fill a shard. Leaving its `with` block writes the last shard and the index."""

    def __init__(self, folder: Path, shard_bytes: int = 2**30) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        self._shard_of: dict[str, int] = {}
        self._shards = 0
        self.nbytes = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """`tensor` must not change afterwards."""
        if name in self._shard_of:
            raise CheckpointError(f"{name} would be written twice")
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        self._pending[name], self._shard_of[name] = tensor, self._shards
        self._pending_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def _flush(self) -> None:
        write_tensors(self._folder / f"{self._shards}.part", self._pending)
        self._pending, self._pending_bytes = {}, 0
        self._shards += 1

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            return
        self._flush()
        count = self._shards
        files = [WEIGHTS] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for i, file in enumerate(files):
            (self._folder / f"{i}.part").rename(self._folder / file)
        if count > 1:
            weight_map = {name: files[shard] for name, shard in self._shard_of.items()}
            write_json(self._folder / INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map})


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # where a full disk may first show
    finally:
        os.close(descriptor)


def _move_back(source: Path, destination: Path) -> None:
    if os.path.lexists(destination) and not os.path.lexists(source):
        destination.rename(source)


def _replace_model(staged: Path, target: Path) -> None:
    """The old `config.json` leaves first and the new one comes last, so that no mixture can be opened."""
    new = sorted(staged.iterdir(), key=lambda path: path.name == "config.json")
    old = [path for pattern in _MODEL_FILES for path in target.glob(pattern)]
    old += [target / path.name for path in new if (target / path.name).exists() and target / path.name not in old]
    for path in (path for path in old if path.is_dir()):
        raise CheckpointError(f"{path} is a folder, where the model has a file")
    (aside := staged.with_suffix(".old")).mkdir()  # outside `staged`, so that it outlives an undo that fails
    moves = [(path, aside / path.name) for path in old] + [(path, target / path.name) for path in new]
    with contextlib.ExitStack() as undo:
        undo.callback(aside.rmdir)
        for source, destination in moves:
            undo.callback(_move_back, source, destination)  # first, as an interrupt can come between the two
            source.rename(destination)
        undo.pop_all()
    shutil.rmtree(aside, ignore_errors=True)


@contextlib.contextmanager
def staged_folder(target: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a hidden folder, whose files become those of `target` if the block ends well. Otherwise it is removed.

    Args:
        overwrite: Accepts a `target` that is not empty. The model in it is replaced, and other files stay.
    """
    target = Path(target).resolve()

    def check_target() -> bool:
        if target.exists() and not target.is_dir():
            raise CheckpointError(f"{target} is a file, expected a folder")
        if target.is_dir() and not overwrite and any(path != staged for path in target.iterdir()):
            raise CheckpointError(f"{target} exists and is not empty; choose another folder, or pass --overwrite")
        return target.is_dir()

    # Inside an existing folder, which may be a mount point or have a parent that is not writable.
    staged = (target if target.is_dir() else target.parent) / f".{target.name[:40]}.{uuid.uuid4().hex[:8]}.partial"
    check_target()
    staged.mkdir(parents=True)
    try:
        yield staged
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        if check_target():
            _replace_model(staged, target)
        else:
            staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
