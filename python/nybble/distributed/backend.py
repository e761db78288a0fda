"""The `torch.distributed` back end "nybble", for CPU tensors: shared memory on one host, and else Gloo inside."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from nybble.distributed import collectives, communicator
from nybble.distributed._elements import FLOATS, FP8_FORMATS
from nybble.errors import ArgumentError

NAME = "nybble"

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

_Op = dist.ReduceOp
_NATIVE_OPS = {_Op.SUM: "sum", _Op.AVG: "avg", _Op.MAX: "max", _Op.MIN: "min", _Op.PREMUL_SUM: "sum"}
_COMBINE: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    _Op.SUM: torch.add,
    _Op.AVG: torch.add,
    _Op.PREMUL_SUM: torch.add,
    _Op.PRODUCT: torch.mul,
    _Op.MAX: torch.maximum,
    _Op.MIN: torch.minimum,
    _Op.BAND: torch.bitwise_and,
    _Op.BOR: torch.bitwise_or,
    _Op.BXOR: torch.bitwise_xor,
}


def parse_op(op: Any, x: Tensor) -> tuple[Any, Tensor]:
    """The kind of a `ReduceOp`, and `x` times any factor that it has."""
    kind = getattr(op, "op", op)
    return kind, x.detach() * op.__getstate__()[1] if kind == _Op.PREMUL_SUM else x


def native_op(kind: Any, x: Tensor) -> str | None:
    return _NATIVE_OPS.get(kind) if x.dtype in FLOATS or x.dtype in FP8_FORMATS else None


class _Done(dist.Work):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


class ProcessGroup(dist.ProcessGroup):
    """Each collective is complete when it returns, `async_op` or not. Gloo serves sparse and point-to-point calls."""

    def __init__(self, store: Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self.gloo: Any = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
        self._ranks = communicator.of_group[self] = communicator.Communicator(self.gloo, timeout=timeout)
        self._name = self._description = ""
        for method in ("send", "recv", "recv_anysource", "gather", "scatter", "monitored_barrier"):
            setattr(self, method, getattr(self.gloo, method))

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def _reduce(self, out: Tensor, x: Tensor, opts: Any, scatters: bool = False) -> None:
        kind, x = parse_op(_Op.SUM if opts is None else opts.reduceOp, x)
        op = native_op(kind, x)
        if op is None:
            self._reduce_any(out, x, kind, scatters)
        elif scatters:
            collectives.reduce_scatter(out, x, None, self._ranks, op)
        else:
            collectives.all_reduce(x, None, self._ranks, op, out=out)

    def _reduce_any(self, out: Tensor, x: Tensor, kind: Any, scatters: bool) -> None:
        """Integers, float64 and the rarer operations travel as bytes, and PyTorch combines them in rank order."""
        if kind == _Op.AVG and not (x.is_floating_point() or x.is_complex()):
            raise ArgumentError(f"op is AVG, but the tensor is {x.dtype}, expected floating-point values")
        terms = x.new_empty(self._ranks.size, *out.shape)
        if scatters:
            collectives.all_to_all(terms, x.reshape(terms.shape), group=self._ranks)
        else:
            collectives.all_gather(terms, x, group=self._ranks)
        total = functools.reduce(_COMBINE[kind], terms)
        out.detach().copy_(total / len(terms) if kind == _Op.AVG else total)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        if tensors[0].is_sparse:
            return self.gloo.allreduce(tensors, opts or dist.AllreduceOptions())
        for tensor in tensors:
            self._reduce(tensor, tensor, opts)
        return _Done(tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Any:  # type: ignore[override]
        for tensor in tensors:
            self._reduce(tensor if opts.rootRank == self._ranks.rank else torch.empty_like(tensor), tensor, opts)
        return _Done(tensors)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        for out, x in zip(outputs, inputs, strict=True):
            self._reduce(out, x, opts, scatters=True)
        return _Done(outputs)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single_coalesced(outputs, [_joined(parts) for parts in inputs], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        for out, x in zip(outputs, inputs, strict=True):
            collectives.all_gather(out, x, group=self._ranks)
        return _Done(outputs)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [x])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        for parts, x in zip(outputs, inputs, strict=True):
            whole = x.new_empty(sum(part.numel() for part in parts))
            _share_out(collectives.all_gather(whole, x, group=self._ranks), parts)
        return _Done([part for parts in outputs for part in parts])

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: Sequence[int], splits: Sequence[int], opts: Any = None
    ) -> Any:
        return _Done([collectives.all_to_all(out, x, out_splits or None, splits or None, group=self._ranks)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        out_counts, counts = ([part.numel() for part in parts] for parts in (outputs, inputs))
        whole = outputs[0].new_empty(sum(out_counts))
        _share_out(collectives.all_to_all(whole, _joined(inputs), out_counts, counts, group=self._ranks), outputs)
        return _Done(outputs)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            collectives.broadcast(tensor, 0 if opts is None else opts.rootRank, group=self._ranks)
        return _Done(tensors)

    def barrier(self, opts: Any = None) -> Any:
        collectives.barrier(self._ranks)
        return _Done([])

    allreduce_coalesced = allreduce
    # The names that older releases of PyTorch call.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]


def _joined(parts: Tensors) -> Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _share_out(whole: Tensor, parts: Tensors) -> None:
    for part, values in zip(parts, whole.split([part.numel() for part in parts]), strict=True):
        part.detach().copy_(values.view(part.shape))


def register() -> None:
    dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu"])
