"""From `config.json` to transformers' config and model, refusing at once one that would fail or fill the memory."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from nybble.checkpoint.json_files import write_json
from nybble.checkpoint.reader import Checkpoint
from nybble.errors import CheckpointError, NybbleError

# Of each, transformers may make that many Python objects.
_MOST = {re.compile(r"layers$|n_layer$|depth$"): 4096, re.compile(r"experts$"): 65536, re.compile(r"labels$"): 2**20}
_NEW_PARAMETERS = 2**28  # room for a head that the files lack


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """For a bad field, transformers raises whatever the code that first uses it does."""
    try:
        yield
    except (NybbleError, MemoryError, OSError, ImportError):
        raise
    except Exception as error:
        raise CheckpointError(f"transformers cannot use {file}: {type(error).__name__}: {error}") from error


def from_cleaned(load: Callable[[str], Any], file: Path, content: dict[str, Any]) -> Any:
    """transformers fails on a byte-order mark, and would act on a `quantization_config`."""
    with tempfile.TemporaryDirectory() as folder, _blaming(file):
        write_json(Path(folder, file.name), content)
        return load(folder)


def _check_counts(file: Path, content: dict[str, Any]) -> None:
    for name, value in content.items():
        if isinstance(value, dict):
            _check_counts(file, value)
        for pattern, most in _MOST.items() if isinstance(value, int) else ():
            if value > most and pattern.search(name):
                raise CheckpointError(f"{file}: {name} is {value}, expected at most {most}")


def model_config(folder: Path, content: dict[str, Any], trust_remote_code: bool) -> Any:
    """`content` is that of the folder's `config.json`, without its `quantization_config`."""
    file = folder / "config.json"
    _check_counts(file, content)
    with _blaming(file):
        remote = (content.get("auto_map") or {}).get("AutoConfig") if trust_remote_code else None
        if remote is None and content.get("model_type") not in transformers.CONFIG_MAPPING:
            hint = "; it comes with code, which trust_remote_code=True would run" if "auto_map" in content else ""
            raise CheckpointError(f"{folder}: transformers lacks the model_type {content.get('model_type')!r}{hint}")
    kind: Any = get_class_from_dynamic_module(remote, folder) if remote else transformers.AutoConfig
    options = {} if remote else {"trust_remote_code": False}
    return from_cleaned(functools.partial(kind.from_pretrained, **options), file, content)


def _named_class(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    if trust_remote_code and (remote := getattr(config, "auto_map", {}).get("AutoModelForCausalLM")):
        return get_class_from_dynamic_module(remote, folder)
    kinds = [getattr(transformers, name, None) for name in config.architectures or ()]
    models = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))
    return next(models, transformers.AutoModelForCausalLM)


def checked_class(tensors: Checkpoint, config: Any, trust_remote_code: bool, wanted: Any = None) -> Any:
    """The model's class, once it is known to make of `config` a model that `tensors` could fill.

    It is never an Auto class, which would look for files itself.
    """
    file = tensors.folder / "config.json"
    with _blaming(file):
        kind = wanted or _named_class(tensors.folder, config, trust_remote_code)
        if not issubclass(kind, transformers.PreTrainedModel):
            if type(config) not in kind._model_mapping:
                name = type(config).__name__
                raise CheckpointError(f"{kind.__name__} has no model for {name}; give another model_class")
            kind = kind._model_mapping[type(config)]
        with torch.device("meta"):
            trial = kind._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    # transformers would allocate every parameter that does not fit, before it reports the first.
    stored = sum(math.prod(entry.shape) * (1 if entry.dtype.is_floating_point else 2) for entry in tensors.values())
    if (count := sum(x.numel() for x in trial.parameters())) > 2 * stored + _NEW_PARAMETERS:
        raise CheckpointError(f"{file} describes {count:,} parameters, but the files hold about {stored:,}")
    return kind


def model_dtype(config: Any, tensors: Checkpoint) -> torch.dtype:
    """The config's, or else that of the largest plain weight."""
    floats = [entry for entry in tensors.values() if entry.dtype.is_floating_point and entry.dtype.itemsize > 1]
    weights = [entry for entry in floats if entry.name.endswith("weight")] or floats
    dtype = config.dtype or (max(weights, key=lambda entry: entry.nbytes).dtype if weights else torch.float32)
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise CheckpointError(f"{tensors.folder / 'config.json'}: dtype is {dtype}, expected one such as bfloat16")
    return dtype


def skeleton(content: dict[str, Any], tensors: Checkpoint, trust_remote_code: bool) -> Any:
    """The transformers model of a config that says nothing of quantization. Only its buffers have values."""
    from accelerate import init_empty_weights  # type: ignore[import-untyped]

    config = model_config(tensors.folder, content, trust_remote_code)
    kind = checked_class(tensors, config, trust_remote_code)
    with init_empty_weights(include_buffers=False), _blaming(tensors.folder / "config.json"):
        return kind._from_config(config, dtype=model_dtype(config, tensors))
