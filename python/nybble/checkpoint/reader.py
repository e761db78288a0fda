"""Reads a folder of safetensors shards, one tensor at a time. Nothing is mapped and nothing is unpickled."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import mmap
import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from nybble.checkpoint.json_files import MOST_BYTES, parse_object, read_json
from nybble.errors import ArgumentTypeError, CheckpointError

WEIGHTS = "model.safetensors"
INDEX = WEIGHTS + ".index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_MOST_DIMENSIONS, _MOST_ELEMENTS = 16, 2**56
_HUGE_PAGE = 2**21


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor on the CPU, in huge pages where Linux has them: they fill faster, and products stream faster."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor that is still in its file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """A new tensor on the CPU. Threads may call this at once."""
        return self.read_into(allocate(self.shape, self.dtype))

    def read_into(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fills a contiguous tensor of as many bytes."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(bytes_of(tensor)) != self.nbytes:
                raise CheckpointError(f"{self.name}: {self.path} is truncated")
        return tensor


def _entry(name: str, fields: Any, path: Path, start: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)
        ):
            pass
        case _:
            described = f"{name}: {path} describes it as {reprlib.repr(fields)}"
            raise CheckpointError(f"{described}, expected a dtype, a shape and data_offsets")
    if len(shape) > _MOST_DIMENSIONS or math.prod(filter(None, shape)) >= _MOST_ELEMENTS:
        limits = f"at most {_MOST_DIMENSIONS} dimensions and under 2^56 elements"
        raise CheckpointError(f"{name} has shape {reprlib.repr(shape)}, expected {limits}")
    if dtype not in DTYPES:
        raise CheckpointError(f"{name} has dtype {dtype}, expected one of {', '.join(DTYPES)}")
    entry = Entry(name, DTYPES[dtype], tuple(shape), path, start + begin)
    if end - begin != entry.nbytes:
        raise CheckpointError(f"{name} has {end - begin} bytes, but {dtype} {shape} needs {entry.nbytes}")
    return entry


def _read_header(path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > size - 8:
            raise CheckpointError(f"{path} is truncated within its header, or is not a safetensors file")
        if length > MOST_BYTES:
            raise CheckpointError(f"{path} has a header of {length:,} bytes, expected at most {MOST_BYTES:,}")
        header = parse_object(file.read(length), path)
    header.pop("__metadata__", None)
    end = 8 + length
    entries = [_entry(name, fields, path, end) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
    for entry in entries:
        if entry.offset != end:
            raise CheckpointError(f"{entry.name} starts at byte {entry.offset} of {path}, expected {end}")
        end += entry.nbytes
        if end > size:
            raise CheckpointError(f"{entry.name} ends at byte {end}, but {path} is truncated to {size}")
    return {entry.name: entry for entry in entries}


def _shard_path(folder: Path, name: str, shard: object) -> Path:
    """Judged by its name alone, since the files of a hub cache are links to another folder."""
    path = PurePosixPath(shard.replace("\\", "/")) if isinstance(shard, str) else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise CheckpointError(f"{name}: {INDEX} puts it in {shard!r}, expected a file inside {folder}")
    if not os.path.isfile(folder / path):  # `Path.is_file` raises for a name that is too long
        raise CheckpointError(f"{name}: its shard {folder / path} is missing")
    return folder / path


def _read_shards(folder: Path) -> dict[str, Entry]:
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{folder / INDEX} has no weight_map")
    headers: dict[Path, dict[str, Entry]] = {}
    paths: dict[str, Path] = {}
    for name, shard in shards.items():
        if not isinstance(shard, str) or shard not in paths:
            paths[shard] = _shard_path(folder, name, shard)
        if (path := paths[shard]) not in headers:
            try:
                headers[path] = _read_header(path)
            except CheckpointError as error:
                raise CheckpointError(f"{error} (the shard of {name})") from None
        if name not in headers[path]:
            raise CheckpointError(f"{name} is missing from {path}, where {INDEX} puts it")
    entries: dict[str, Entry] = {}
    for path in sorted(headers):
        for name, entry in headers[path].items():
            if name not in shards or paths[shards[name]] != path:
                raise CheckpointError(f"{name} is in {path}, but {INDEX} does not put it there")
            entries[name] = entry
    return entries


class Checkpoint(Mapping[str, Entry]):
    """The tensors of a folder by name, in the order of their bytes. Opening it reads and checks every header."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if (self.folder / WEIGHTS).is_file():
            self._entries = _read_header(self.folder / WEIGHTS)
        elif (self.folder / INDEX).is_file():
            self._entries = _read_shards(self.folder)
        else:
            raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights are never read")

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def read_config(folder: Path) -> dict[str, Any]:
    """The content of `config.json`."""
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise CheckpointError(f"{folder} is an adapter: open its base model, then use peft.PeftModel.from_pretrained")
    return read_json(folder / "config.json")


def locate(source: str | os.PathLike[str], *, code: bool = False, **hub_options: Any) -> Path:
    """A folder as it is, or else the download of a model on the Hugging Face hub, without its pickles.

    Args:
        code: Whether to fetch Python files too.
        hub_options: For `huggingface_hub.snapshot_download`, such as `revision`.
    """
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"the model is a {type(source).__name__}, expected a folder or a hub name")
    if os.path.isdir(source):
        return Path(source)
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or os.path.exists(source):
        raise CheckpointError(f"{source} is not a folder")
    from huggingface_hub import snapshot_download

    wanted = ["model*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", *(["*.py"] if code else [])]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted, ignore_patterns=["*/*"], **hub_options))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{source} is not a folder, and the hub did not supply it: {error}") from error
