"""Has FSDP2 gather weights as codes and scales.

FSDP2 looks for two methods on each parameter's local tensor. They are set on that very tensor, which stays a plain one,
so optimizers, gradient clipping and checkpoints see nothing new.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.models.converted import ConvertedLinear
from nybble.pytorch.parallel import collectives
from nybble.pytorch.parallel.dtensor import is_dtensor
from nybble.pytorch.parallel.shards import Part, Shard, block_height, join, parts_of, quantize_shards
from nybble.pytorch.runtime.state_dict import QuantizingModule
from nybble.pytorch.stored.store import Store, key_of
from nybble.pytorch.stored.tensor import QuantizedTensor
from nybble.recipe import Recipe
from nybble.recipe.recipes import checked_recipe
from nybble.schemes import Scheme

Tensor = torch.Tensor
_ALIGNMENT = 16

logger = logging.getLogger("nybble")


def _blocks(rows: range, height: int) -> range:
    """Those of `height` rows that `rows` reach into."""
    return range(rows.start // height, -(-rows.stop // height)) if rows else range(0)


def _overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def _input_record() -> Any:
    """Only this may have another shape than the padded shard, if shards are uneven. Early releases of FSDP2 lack it."""
    from torch.distributed.fsdp._fully_shard import _fsdp_api

    return getattr(_fsdp_api, "AllGatherInput", None)


class _Weight:
    """One rank's view of a matrix whose rows FSDP2 has shared out."""

    def __init__(self, unit: _Unit, module: torch.nn.Module, name: str) -> None:
        self.unit, self.module, self.name = unit, module, name
        self.shape = rows, columns = tuple(getattr(module, name).shape)
        self.rank, ranks = unit.group.rank(), unit.group.size()
        self.shard_rows = step = -(-rows // ranks)
        self.owned = [range(min(r * step, rows), min((r + 1) * step, rows)) for r in range(ranks)]
        height = block_height(unit.scheme, columnwise=False) or 1
        self.has_split_blocks = step % height != 0
        # A rank quantizes whole blocks, and so needs some rows of its neighbours.
        spans = (_blocks(own, height) for own in self.owned)
        self.needed = [range(span.start * height, min(span.stop * height, rows)) for span in spans]
        self.whole_parts = parts_of(unit.scheme, rows, columns, False)
        self.parts: list[Part] = []  # of each rank's message
        for whole in self.whole_parts:
            count = max(len(_blocks(own, whole.height)) for own in self.owned) if whole.height else 1
            self.parts.append(whole._replace(offset=self.parts[-1].end if self.parts else 0, rows=count))
        self.attach()

    def attach(self) -> None:
        """`to_empty` and `load_state_dict(assign=True)` replace the local tensor."""
        parameter = getattr(self.module, self.name)
        if is_dtensor(parameter):  # or else it is gathered at the moment
            self.local = parameter._local_tensor
            vars(self.local).update(fsdp_pre_all_gather=self.before, fsdp_post_all_gather=self.after)

    def rows_for(self, values: Tensor, rank: int) -> Tensor:
        own = self.owned[self.rank]
        rows = range(0) if rank == self.rank else _overlap(own, self.needed[rank])
        return values[rows.start - own.start : rows.stop - own.start] if rows else values[:0]

    def elements_from(self, rank: int) -> int:
        return 0 if rank == self.rank else len(_overlap(self.owned[rank], self.needed[self.rank])) * self.shape[1]

    def message(self, buffer: Tensor) -> Tensor:
        """This rank's rows of `buffer`, which holds those that it needed."""
        own, needed = self.owned[self.rank], self.needed[self.rank]
        message = buffer.new_zeros(-(-self.parts[-1].end // _ALIGNMENT) * _ALIGNMENT)
        if own:
            sources = parts_of(self.unit.scheme, len(needed), self.shape[1], False)
            for part, source in zip(self.parts, sources, strict=True):
                rows = _blocks(range(own.start - needed.start, own.stop - needed.start), part.height or len(needed))
                part.of(message)[: len(rows)] = source.of(buffer)[rows.start : rows.stop]
        return message

    def before(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[tuple[Any], None]:
        message, record = self.unit.message_of(self, policy.param_dtype), _input_record()
        return (message if record is None else record(message, dim=0),), None

    def after(
        self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: QuantizedTensor | None = None
    ) -> tuple[QuantizedTensor, list[Tensor]] | None:
        codes = gathered[0].new_zeros(self.whole_parts[-1].end) if out is None else out.codes
        messages = gathered[0].view(len(self.owned), -1)
        join(messages, self.parts, self.shard_rows, self.whole_parts, codes.data)  # autograd may have saved `codes`
        if out is not None:
            return None
        return QuantizedTensor(Store(codes, key_of(self.unit.scheme), self.shape, dtype)), [codes]


class _Unit:
    """Weights that FSDP2 gathers together. The first that it asks for quantizes all, with shared collectives."""

    def __init__(self, scheme: Scheme, group: Any) -> None:
        self.scheme, self.group = scheme, group
        self.weights: list[_Weight] = []
        self.messages: dict[_Weight, Tensor] = {}

    def message_of(self, weight: _Weight, dtype: torch.dtype | None) -> Tensor:
        if weight not in self.messages:
            values = {w: w.local.detach().to(dtype or w.local.dtype) for w in self.weights}
            values |= self._with_whole_blocks({w: own for w, own in values.items() if w.has_split_blocks})
            results = quantize_shards([Shard(rows, self.scheme, None, 0) for rows in values.values()], self.group)
            self.messages = {w: w.message(result[0]) for w, result in zip(values, results, strict=True)}
        return self.messages.pop(weight)

    def _with_whole_blocks(self, shards: dict[_Weight, Tensor]) -> dict[_Weight, Tensor]:
        """Completes the square blocks that shard edges cut, in one collective."""
        if not shards:
            return {}
        ranks = range(self.group.size())
        outgoing = [torch.cat([w.rows_for(own, rank).flatten() for w, own in shards.items()]) for rank in ranks]
        counts = [[w.elements_from(rank) for w in shards] for rank in ranks]
        sizes = [sum(of_rank) for of_rank in counts]
        incoming = collectives.all_to_all(torch.cat(outgoing), list(map(len, outgoing)), sizes, self.group)
        pieces = [part.split(of_rank) for part, of_rank in zip(incoming.split(sizes), counts, strict=True)]
        return {
            w: torch.cat([own if r == w.rank else pieces[r][i].view(-1, w.shape[1]).to(own.dtype) for r in ranks])
            for i, (w, own) in enumerate(shards.items())
        }


def _whole_matrices(module: torch.nn.Module) -> Iterator[str]:
    """The names of the parameters that `module` multiplies by as they are, each with scales of its own."""
    if isinstance(module, ConvertedLinear):
        yield "weight"
    elif isinstance(module, QuantizingModule):
        for state in module._nybble_states.values():
            if state.parameters is not None and len(state.parameters[1]) == state.experts:
                yield from state.parameters[1]


def _is_sharded_by_rows(parameter: Any) -> bool:
    if not is_dtensor(parameter) or parameter.ndim != 2 or parameter.numel() == 0:
        return False
    if _input_record() is None and len(parameter) % parameter.device_mesh.shape[-1] != 0:
        return False
    *replicas, last = parameter.placements
    is_offloaded = parameter.device.type not in (parameter.device_mesh.device_type, "meta")
    return last.is_shard(0) and all(placement.is_replicate() for placement in replicas) and not is_offloaded


def _with_units(module: torch.nn.Module, prefix: str = "", unit: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """Each module, after its prefix and before the innermost one around it that `fully_shard` was given."""
    from torch.distributed.fsdp import FSDPModule

    unit = module if isinstance(module, FSDPModule) else unit
    yield prefix, module, unit
    for name, child in module.named_children():
        yield from _with_units(child, f"{prefix}{name}.", unit)


def _attach_all(weights: Sequence[_Weight], *_: object) -> None:
    for weight in weights:
        weight.attach()


def gather_weights_quantized(model: torch.nn.Module, recipe: Recipe | None = None) -> list[str]:
    """Has FSDP2 gather the weights of nybble's layers as codes and scales. Returns the names of those weights.

    Call it on all ranks, after `fully_shard` and before the first forward pass. Shards stay in high precision. A
    gathered weight has the values of the whole one quantized in one process, and runs as a `QuantizedTensor` does under
    `quantized_model_init`. Matrices that stay unquantized on the wire are logged: those that are tied, transposed,
    stacked, offloaded, cut by `parameters_split`, or not sharded by rows alone. Under PyTorch 2.10, so are those whose
    rows the ranks cannot share evenly.

    Args:
        recipe: The one that the model will run under. By default `Float8CurrentScaling()`.
    """
    check_type("model", model, torch.nn.Module)
    recipe = checked_recipe(recipe)
    scheme = recipe.schemes()["weight"][0]
    key_of(scheme)  # refuses stochastic rounding
    modules = list(_with_units(model))
    if all(unit is None for _, _, unit in modules):
        raise ArgumentError("gather_weights_quantized: model is not sharded, expected one that fully_shard has taken")

    uses = collections.Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    units: dict[tuple[Any, Any], _Unit] = {}
    taken, left = [], []
    for prefix, module, owner in modules:
        whole = set(_whole_matrices(module))
        for name, parameter in module.named_parameters(recurse=False):
            if owner is not None and name in whole and uses[id(parameter)] == 1 and _is_sharded_by_rows(parameter):
                group = parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
                unit = units.setdefault((owner, group), _Unit(scheme, group))
                unit.weights.append(_Weight(unit, module, name))
                taken.append(prefix + name)
            elif isinstance(module, QuantizingModule) and parameter.ndim > 1:
                left.append(prefix + name)
    if left:
        logger.warning("gather_weights_quantized leaves these to be gathered unquantized: %s", ", ".join(left))
    weights = [weight for unit in units.values() for weight in unit.weights]
    model.register_forward_pre_hook(functools.partial(_attach_all, weights), prepend=True)
    return taken
