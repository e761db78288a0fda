"""Expert parallelism: tokens go to the ranks that hold their experts, and come back, quantized on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

import nybble
from nybble import schemes
from nybble._arguments import check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.parallel import collectives
from nybble.pytorch.parallel.shards import block_height
from nybble.pytorch.support.operators import check_integers, check_values, refuse_second_derivative
from nybble.schemes import Scheme

Tensor = torch.Tensor
_OWNER = "ExpertExchange"


def _wire_scheme(name: str, scheme: str | Scheme | None) -> Scheme | None:
    found = None if scheme is None else schemes.scheme(scheme)
    if found is not None and block_height(found, columnwise=False) > 1:
        raise ArgumentError(f"{_OWNER}: {name} has blocks of {found.block}, expected blocks that lie within a token")
    return found


class _Wire:
    """Rows as bytes that each decode on their own: the codes, the block scales, and the sender's tensor-wide scale."""

    def __init__(self, rows: Tensor, scheme: Scheme) -> None:
        self.sent = sent = nybble.quantize(rows, scheme)
        parts = [sent.data, sent.scales]
        if sent.stored_global is not None:
            parts.append(sent.stored_global.reshape(-1, 1))
        self.layout = [(part.shape[1] * part.itemsize, part.dtype) for part in parts]
        self.bytes = torch.cat([part.view(torch.uint8).expand(len(rows), -1) for part in parts], 1)

    def decode(self, received: Tensor) -> Tensor:
        sent, pieces = self.sent, received.split([width for width, _ in self.layout], 1)
        data, scales, *rest = (
            piece.clone(memory_format=torch.contiguous_format).view(dtype)
            for piece, (_, dtype) in zip(pieces, self.layout, strict=True)
        )
        scheme = sent.scheme.replace(block="row") if sent.scheme.block == "tensor" else sent.scheme
        shape, global_scale = (len(received), sent.shape[1]), rest[0].flatten() if rest else None
        q = nybble.QuantizedTensor.from_parts(data, scales, scheme, shape, global_scale, global_form=sent.global_form)
        return q.dequantize(sent.dtype)  # type: ignore[no-any-return]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: ExpertExchange, to_experts: bool, is_exact: bool) -> Tensor:
        ctx.how = exchange, to_experts, is_exact
        return exchange._move(rows, to_experts, None if is_exact else exchange.scheme)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_OWNER)
        exchange, to_experts, is_exact = ctx.how
        return exchange._move(grad, not to_experts, None if is_exact else exchange.gradient_scheme), None, None, None


class ExpertExchange:
    """One batch's trip to experts that the ranks share out, the first experts on rank 0. All ranks must make one.

    Making it exchanges the counts, and waits for a GPU. Its sizes depend on them, so `torch.compile` does not trace it.
    A rank's own tokens are quantized like the rest, so a token's values do not depend on where its expert is.

    Args:
        tokens_per_expert: How many of this rank's rows go to each expert of all ranks.
        group: By default all ranks.
        scheme: How rows cross, both ways. None sends them as they are.
        gradient_scheme: How their gradients do. By default `scheme`.

    Attributes:
        m_splits: The rows of each of this rank's experts after `dispatch`, for `GroupedLinear`.
    """

    def __init__(
        self,
        tokens_per_expert: Sequence[int] | Tensor,
        group: Any = None,
        scheme: str | Scheme | None = None,
        gradient_scheme: str | Scheme | None = None,
    ) -> None:
        if group is not None:
            check_type("group", group, dist.ProcessGroup)
        self.scheme = _wire_scheme("scheme", scheme)
        self.gradient_scheme = _wire_scheme("gradient_scheme", gradient_scheme) or self.scheme
        self.group = group
        check_type("tokens_per_expert", tokens_per_expert, (Tensor, list, tuple))
        counts, ranks = torch.as_tensor(tokens_per_expert), dist.get_world_size(group)
        check_integers(_OWNER, "tokens_per_expert", counts)
        if counts.ndim != 1 or len(counts) == 0 or len(counts) % ranks or counts.min() < 0:
            raise ShapeError(
                f"{_OWNER}: tokens_per_expert is {counts.tolist()}, expected as many counts for each of {ranks} ranks"
            )
        device = "cuda" if "nccl" in dist.get_backend_config(group) else "cpu"
        sent = counts.to(device, torch.int64).view(ranks, -1)
        received = collectives.all_to_all(sent, [1] * ranks, [1] * ranks, group)
        self.m_splits: list[int] = received.sum(0).tolist()
        self._sent, self._received = sent.sum(1).tolist(), received.sum(1).tolist()
        # Rows arrive by rank and then by expert, while experts take them by expert and then by rank.
        experts = torch.arange(received.shape[1], device=device).repeat(ranks)
        self._by_expert = experts.repeat_interleave(received.flatten()).argsort(stable=True)
        self._by_rank = self._by_expert.argsort()

    @_disable_dynamo
    def dispatch(self, rows: Tensor, *, exact: bool = False) -> Tensor:
        """From this rank's rows, sorted by expert as by `moe_permute`, those of all ranks for its own experts.

        With `exact` nothing is quantized, as suits a column of routing probabilities.
        """
        self._check(rows, sum(self._sent))
        return _Move.apply(rows, self, True, exact)  # type: ignore[no-any-return]

    @_disable_dynamo
    def combine(self, rows: Tensor, *, exact: bool = False) -> Tensor:
        """Takes each expert's results back to where `dispatch` found the tokens, ready for `moe_unpermute`."""
        self._check(rows, sum(self._received))
        return _Move.apply(rows, self, False, exact)  # type: ignore[no-any-return]

    def _check(self, rows: Tensor, count: int) -> None:
        check_values(_OWNER, "rows", rows, ndim=2)
        if len(rows) != count:
            raise ShapeError(f"{_OWNER}: rows has shape {list(rows.shape)}, expected {count} rows")

    def _move(self, rows: Tensor, to_experts: bool, scheme: Scheme | None) -> Tensor:
        wire = None if scheme is None else _Wire(rows, scheme)
        message = rows if wire is None else wire.bytes
        if to_experts:
            message = collectives.all_to_all(message, self._sent, self._received, self.group)
            message = message.index_select(0, self._by_expert.to(rows.device))
        else:
            message = message.index_select(0, self._by_rank.to(rows.device))
            message = collectives.all_to_all(message, self._received, self._sent, self.group)
        return message if wire is None else wire.decode(message)
