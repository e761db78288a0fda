"""The JSON of configs, indexes and safetensors headers, within limits that bound time and memory."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from nybble.errors import CheckpointError

MOST_BYTES = 100_000_000  # safetensors' own limit on a header
_MOST_ITEMS = 4_000_000  # two bytes of text can make an object of 60
_DEEPEST = 32


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        members = (member for holder in level for member in (holder.values() if type(holder) is dict else holder))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def parse_object(text: bytes, path: Path) -> dict[str, Any]:
    if sum(map(text.count, (b",", b"[", b"{"))) > _MOST_ITEMS:
        raise CheckpointError(f"{path} holds JSON of more than {_MOST_ITEMS:,} items")
    too_deep = CheckpointError(f"{path} holds JSON that nests more than {_DEEPEST} deep")
    try:
        value = json.loads(text)  # from bytes, it skips a byte-order mark
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{path} holds no valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds a JSON {type(value).__name__}, expected an object")
    if _is_too_deep(value):
        raise too_deep
    return value


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise CheckpointError(f"{path} has {size:,} bytes, expected at most {MOST_BYTES:,}")
    return parse_object(path.read_bytes(), path)


def copy_json(source: Path, target: Path) -> None:
    """Without its byte-order mark, on which transformers fails."""
    target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
