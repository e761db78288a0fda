"""Narrow gradients and weights for DDP and FSDP2."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import GradBucket

from nybble import schemes
from nybble._arguments import check_type
from nybble.distributed import collectives
from nybble.distributed.backend import native_op, parse_op
from nybble.distributed.communicator import Communicator, communicator_of
from nybble.errors import ArgumentError
from nybble.schemes import Scheme

Tensor = torch.Tensor
ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)


class _Averager:
    """Averages DDP's buckets beside the backward pass: on a stream of a GPU, or on a thread if there is a network."""

    def __init__(self, scheme: Scheme | None, group: Any) -> None:
        self._scheme = scheme
        self._ranks = communicator_of("ddp_hook", group)
        if self._ranks is not group and not self._ranks.uses_shared_memory:
            self._ranks = Communicator(group, shared_memory=False)  # so that the model's own collectives can go on
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "nybble")
        self._stream: torch.cuda.Stream | None = None

    def _average(self, bucket: Tensor) -> Tensor:
        collectives.all_reduce(bucket, self._scheme, self._ranks, "avg")
        return bucket

    def start(self, bucket: Tensor) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[bucket.device] if bucket.is_cuda else None)
        if bucket.is_cuda:
            self._stream = self._stream or torch.cuda.Stream(bucket.device)
            self._stream.wait_stream(torch.cuda.current_stream(bucket.device))
            with torch.cuda.stream(self._stream):
                future.set_result(self._average(bucket))
        elif self._ranks.uses_shared_memory:
            future.set_result(self._average(bucket))
        else:
            task = self._thread.submit(self._average, bucket)
            task.add_done_callback(lambda _: future.set_result(None))
            return future.then(lambda _: task.result())  # DDP sees an error only if a callback raises it
        return future


def ddp_hook(
    scheme: str | Scheme | None = "mxfp8", group: Any = None
) -> Callable[[Any, GradBucket], torch.futures.Future[Tensor]]:
    """A hook for `ddp.register_comm_hook(None, hook)` that averages gradients with `scheme` as the wire format.

    Args:
        group: DDP's process group if that is not the whole world, or a `Communicator` that nothing else uses during
            the backward pass. The hook's state may give it instead.
    """
    wire = None if scheme is None else schemes.scheme(scheme)
    averagers: dict[int, _Averager] = {}

    def nybble_hook(state: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        if id(state) not in averagers:
            averagers[id(state)] = _Averager(wire, state if group is None else group)
        return averagers[id(state)].start(bucket.buffer())

    return nybble_hook


class _FsdpCollective:
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @staticmethod
    def parse(op: Any, x: Tensor) -> tuple[str, Tensor]:
        kind, x = parse_op(op, x)
        name = native_op(kind, x)
        if name is None:
            raise ArgumentError(f"compress_fsdp: FSDP asks for {kind} of {x.dtype}, expected a sum or mean of floats")
        return name, x


class _ReduceScatter(_FsdpCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        name, x = self.parse(op, input_tensor)
        collectives.reduce_scatter(output_tensor, x, self.scheme, group, name)


class _AllReduce(_FsdpCollective):
    def __call__(self, tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> None:
        name, x = self.parse(op, tensor)
        collectives.all_reduce(x, self.scheme, group, name, out=tensor)


class _AllGather(_FsdpCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        if not input_tensor.is_floating_point():
            raise ArgumentError(
                "compress_fsdp: weights is given, but FSDP gathers this module as bytes, since its parameters are "
                "already quantized or differ in type"
            )
        collectives.all_gather(output_tensor, input_tensor, self.scheme, group)


def compress_fsdp(
    model: ModuleT, gradients: str | Scheme | None = "mxfp8", weights: str | Scheme | None = None
) -> ModuleT:
    """Gives wire formats to every module of `model` that `fully_shard` has sharded, and returns `model`.

    Args:
        gradients: Of the reduce-scatter and, where PyTorch lets it be replaced, of HSDP's all-reduce.
        weights: Of the all-gather. It rounds the gathered copy of every parameter, norms and biases too, while the
            shards keep their precision. None leaves a collective as it is.
    """
    from torch.distributed.fsdp import FSDPModule  # takes seconds to import

    check_type("model", model, torch.nn.Module)
    for_gradients, for_weights = (None if scheme is None else schemes.scheme(scheme) for scheme in (gradients, weights))
    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ArgumentError("compress_fsdp: model has no sharded module, expected one that fully_shard has been given")
    for module in sharded:
        if for_gradients is not None:
            module.set_custom_reduce_scatter(_ReduceScatter(for_gradients))
            with contextlib.suppress(AttributeError, ValueError):  # an older PyTorch, or no replicas
                module.set_custom_all_reduce(_AllReduce(for_gradients))
        if for_weights is not None:
            module.set_custom_all_gather(_AllGather(for_weights))
    return model
