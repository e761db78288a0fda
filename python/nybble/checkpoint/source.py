"""An unquantized checkpoint as a model on the meta device, whose weights are read when they are wanted."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
from collections.abc import Callable, Sequence
from operator import index
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nybble.checkpoint.dialects import Quantization
from nybble.checkpoint.reader import Checkpoint, Entry, read_config
from nybble.checkpoint.stored import stem_of
from nybble.errors import CheckpointError
from nybble.pytorch.models.packed import HALVES, join_gate, matrices
from nybble.pytorch.ptq.layer import Matrices

Tensor = torch.Tensor

_PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2", "smollm3")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def mapped(entry: Entry) -> Tensor:
    """The tensor in the system's file cache itself, which is several times faster to read than a copy is to make."""
    if entry.nbytes < 2**20 or entry.offset % entry.dtype.itemsize:
        return entry.read()
    lead = entry.offset % mmap.ALLOCATIONGRANULARITY
    with entry.path.open("rb") as file:
        try:
            memory = mmap.mmap(file.fileno(), lead + entry.nbytes, offset=entry.offset - lead, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):
            return entry.read()
    return torch.frombuffer(memory, dtype=entry.dtype, offset=lead).view(entry.shape)


def _decoder_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    width, inner, heads = config["hidden_size"], config["intermediate_size"], index(config["num_attention_heads"])
    head_size = index(config.get("head_dim") or width // heads)
    queries, keys = heads * head_size, index(config.get("num_key_value_heads") or heads) * head_size
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    block = {"self_attn": attention, "mlp": {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}}
    layers = {
        f"model.layers.{layer}.{part}.{name}_proj.weight": shape
        for layer in range(config["num_hidden_layers"])
        for part, shapes in block.items()
        for name, shape in shapes.items()
    }
    return {_EMBEDDING: (config["vocab_size"], width), **layers, _HEAD: (config["vocab_size"], width)}


def _plain_skeleton(config: dict[str, Any], tensors: Checkpoint) -> nn.Module | None:
    """The layers of a file that holds just the usual dense decoder. Importing transformers takes longer than
    converting a small one."""
    found = {name: entry for name, entry in tensors.items() if len(entry.shape) >= 2}
    if config.get("tie_word_embeddings") and _EMBEDDING in found:
        found.setdefault(_HEAD, found[_EMBEDDING])
    try:
        is_plain = config["model_type"] in _PLAIN_TYPES and config["architectures"][0].endswith("ForCausalLM")
        shapes = _decoder_shapes(config) if is_plain and config["num_hidden_layers"] < len(found) else None
    except (LookupError, TypeError, AttributeError, ArithmeticError):
        return None
    if shapes != {name: entry.shape for name, entry in found.items()}:
        return None
    model = nn.Module()
    for name in shapes or ():
        *parents, own, _ = name.split(".")
        holder = model
        for parent in parents:
            holder = holder._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
        layer = nn.Embedding(1, 1) if name == _EMBEDDING else nn.Linear(1, 1, bias=False)
        weight = torch.empty(found[name].shape, dtype=found[name].dtype, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
        holder.add_module(own, layer)
    return model


@dataclasses.dataclass(frozen=True)
class _Stack(Sequence[Tensor]):
    """Reads an expert when it is indexed."""

    experts: int
    read: Callable[[int], Tensor]

    def __len__(self) -> int:
        return self.experts

    def __getitem__(self, expert: Any) -> Any:
        return self.read(range(self.experts)[expert])


class Source:
    """Opening it reads only headers.

    Attributes:
        config: The content of `config.json`.
        model: On the meta device. It can run, after `fill`, only if `runnable` was asked for.
        ties: For each parameter that is tied to another, that one's name.
    """

    def __init__(self, folder: Path, *, runnable: bool = False, trust_remote_code: bool = False) -> None:
        self.folder, self.config, self.tensors = folder, read_config(folder), Checkpoint(folder)
        codes = [name for name, entry in self.tensors.items() if stem_of(entry)]
        if Quantization.take_from(self.config, folder).dialect is not None or codes:
            raise CheckpointError(f"{folder} is quantized already, expected a model of 16 or 32 bits")
        self._entries: dict[str, Entry] = {}  # by the model's names
        self._experts: dict[tuple[str, str], dict[int, Entry]] = {}
        self._rearranged: set[str] = set()
        self.model: Any = None if runnable else _plain_skeleton(self.config, self.tensors)
        if self.model is None:
            from nybble.checkpoint.building import skeleton

            self.model = skeleton(self.config, self.tensors, trust_remote_code)
            self._match_names()
            ties = self.model.all_tied_weights_keys
        else:
            self._entries |= self.tensors
            ties = {_HEAD: _EMBEDDING} if self.config.get("tie_word_embeddings") else {}
        self.ties: dict[str, str] = dict(ties)
        for pair in ties.items():
            if held := next((name for name in pair if name in self._entries), None):
                self._entries = dict.fromkeys(pair, self._entries[held]) | self._entries

    def _match_names(self) -> None:
        from nybble.checkpoint.naming import Names

        names, state = Names(self.model), self.model.state_dict()
        for name, entry in self.tensors.items():
            key, is_rearranged = names.key_of(name, state)
            if not is_rearranged:
                self._entries[key] = entry
                continue
            self._rearranged.add(key)
            with contextlib.suppress(CheckpointError):
                place = names.place(name, name.removesuffix(".weight"), is_stack=False)
                if place is not None and place.expert is not None:
                    self._experts.setdefault((place.module, place.weight), {})[place.expert] = entry

    def _pieces(self, layer: str, weight: str) -> list[dict[int, Entry]]:
        """If the file holds each expert apart: those of the weight, or of its two halves."""
        parts = HALVES if (layer, HALVES[0]) in self._experts and weight == "gate_up_proj" else (weight,)
        return [self._experts.get((layer, part), {}) for part in parts]

    def is_rearranged(self, layer: str) -> bool:
        """Whether transformers builds the layer's weights from the file's in a way that nybble does not follow."""
        keys = {f"{layer}.{weight}": weight for weight in matrices(self.model.get_submodule(layer))}
        if all(key in self._entries or any(self._pieces(layer, weight)) for key, weight in keys.items()):
            return False
        parent = layer.rpartition(".")[0]  # one tensor may be split among siblings
        return any(key.startswith(parent) for key in self._rearranged) and not any(
            module == layer for module, _ in self._experts
        )

    def entries(self, layer: str) -> list[Entry]:
        """Those of the layer's matrices, once they are known to be complete and of the right shapes."""
        module, found = self.model.get_submodule(layer), []
        for weight, view in matrices(module).items():
            key, pieces = f"{layer}.{weight}", self._pieces(layer, weight)
            if key in self._entries or not any(pieces):
                wanted = [(key, self._entries.get(key), tuple(getattr(module, weight).shape))]
            else:
                shape = (view.shape[1] // len(pieces), view.shape[2])
                wanted = [(f"expert {e} of {key}", each.get(e), shape) for each in pieces for e in range(len(view))]
            for name, entry, shape in wanted:
                if entry is None:
                    raise CheckpointError(f"{name} is missing from {self.folder}")
                if entry.shape != shape:
                    raise CheckpointError(f"{entry.name} has shape {list(entry.shape)}, expected {list(shape)}")
                found.append(entry)
        return found

    def matrices(self, layer: str) -> Matrices:
        """Of a layer that `entries` accepts."""
        module = self.model.get_submodule(layer)
        return {
            weight: [self._read(layer, weight, view, 0)]
            if view.ndim == 2
            else _Stack(len(view), functools.partial(self._read, layer, weight, view))
            for weight, view in matrices(module).items()
        }

    def _read(self, layer: str, weight: str, view: Tensor, expert: int) -> Tensor:
        entry = self._entries.get(f"{layer}.{weight}")
        if entry is None:
            parts = [mapped(each[expert])[None] for each in self._pieces(layer, weight)]
            return (join_gate(self.model.get_submodule(layer), *parts) if len(parts) == 2 else parts[0])[0]
        if view.ndim == 3:
            offset = entry.offset + expert * entry.nbytes // len(view)
            entry = dataclasses.replace(entry, shape=entry.shape[1:], offset=offset)
        x = mapped(entry)
        return x.T if view.stride(-1) != 1 or view.shape[-2:] != x.shape else x

    def fill(self, keys: Sequence[str], device: torch.device) -> None:
        """Gives the model's parameters and buffers of these names their values."""
        for key in keys:
            layer, _, name = key.rpartition(".")
            module = self.model.get_submodule(layer)
            held = getattr(module, name)
            if key in self._entries:
                x = mapped(self._entries[key])
            elif any(self._pieces(layer, name)):
                x = torch.stack(list(self.matrices(layer)[name]))
                x = x if matrices(module)[name].stride(-1) == 1 else x.mT
            else:
                raise CheckpointError(
                    f"{key} is missing from {self.folder}, or transformers rearranges it. If so, calibrate the loaded "
                    "model with te.quantize_weights"
                )
            if x.shape != held.shape:
                raise CheckpointError(f"{key} has shape {list(x.shape)}, expected {list(held.shape)}")
            x = x.to(device, held.dtype)
            setattr(module, name, nn.Parameter(x, requires_grad=False) if isinstance(held, nn.Parameter) else x)
