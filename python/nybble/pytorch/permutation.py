"""Sends tokens to their experts' rows and brings them back. Results are deterministic on every device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nybble._arguments import check_size, check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.functional import routes
from nybble.pytorch.support.dtypes import check_floating
from nybble.pytorch.support.operators import check_integers, check_shape, check_values, is_integer

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

Tensor = torch.Tensor


def _check_map_type(op: str, map_type: str) -> None:
    if map_type not in ("mask", "index"):
        raise ArgumentError(f"{op}: map_type is {map_type!r}, expected 'mask' or 'index'")


def _check_routing(op: str, inp: Tensor, routing_map: Tensor) -> None:
    check_values(op, "inp", inp, ndim=2)
    check_type("routing_map", routing_map, Tensor)
    if routing_map.ndim != 2:
        raise ShapeError(f"{op}: routing_map has shape {list(routing_map.shape)}, expected a row for each token")
    check_shape(op, "routing_map", routing_map, (inp.shape[0], routing_map.shape[1]), inp.device)


def _check_probs(op: str, name: str, probs: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_type(name, probs, Tensor)
    check_floating(op, name, probs.dtype)
    check_shape(op, name, probs, shape, device)


def _row_count(num_out_tokens: int | Tensor | None) -> int:
    if num_out_tokens is None:
        return -1
    if not is_integer(num_out_tokens):
        check_type("num_out_tokens", num_out_tokens, int)
    return int(num_out_tokens)


def _mask_routes(routing_map: Tensor, num_out_tokens: int | Tensor | None) -> tuple[Tensor, int]:
    mask, rows = routing_map.bool(), _row_count(num_out_tokens)
    rows = int(mask.count_nonzero()) if rows < 0 else rows
    return routes.route_by_mask(mask, rows, None), rows


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of `inp` [tokens, hidden] by expert, in token order within each, and a map for `moe_unpermute`.

    Args:
        routing_map: With "mask", [tokens, experts], non-zero where a token goes. With "index", [tokens, k] expert
            numbers, of which a negative one goes nowhere.
        num_out_tokens: The number of rows. Fewer than are routed drops the last ones, and any more are zero. With
            "index", 0 or less means `tokens * k`. With "mask", -1 counts them, which waits for a GPU.
        max_token_num: A speed hint, which does nothing.
    """
    _check_map_type("moe_permute", map_type)
    _check_routing("moe_permute", inp, routing_map)
    if map_type == "mask":
        links, rows = _mask_routes(routing_map, num_out_tokens)
    else:
        check_integers("moe_permute", "routing_map", routing_map)
        rows = _row_count(num_out_tokens)
        rows = rows if rows > 0 else routing_map.numel()
        links = routes.route_by_index(routing_map.long(), rows)
    return routes.spread(inp, links, rows), links


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask. Returns the rows, each row's entry of `probs` [tokens, experts], and the map."""
    _check_routing("moe_permute_with_probs", inp, routing_map)
    _check_probs("moe_permute_with_probs", "probs", probs, routing_map.shape, inp.device)
    links, rows = _mask_routes(routing_map, num_out_tokens)
    return routes.spread(inp, links, rows), routes.spread_weights(probs, links, rows), links


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with zeros after each expert's rows up to a multiple of `align_size`.

    Also returns the padding before each expert, or None if there is no padding, and the padded counts. Under
    `torch.compile` the former is never None.

    Args:
        tokens_per_expert: The sums of the columns of `routing_map`. On the CPU they save a GPU a wait.
    """
    op = "moe_permute_and_pad_with_probs"
    _check_routing(op, inp, routing_map)
    _check_probs(op, "probs", probs, routing_map.shape, inp.device)
    check_integers(op, "tokens_per_expert", tokens_per_expert)
    check_shape(op, "tokens_per_expert", tokens_per_expert, routing_map.shape[1:], tokens_per_expert.device)
    align_size = check_size(op, "align_size", align_size, 1)
    mask, counts = routing_map.bool(), tokens_per_expert.long()
    is_eager = not torch.compiler.is_compiling()
    if is_eager and mask.is_cpu and not torch.equal(routed := mask.sum(0), counts.cpu()):
        raise ArgumentError(f"{op}: tokens_per_expert is {counts.tolist()}, but routing_map has {routed.tolist()}")

    padding = -counts % align_size
    padded = counts + padding
    rows, added = torch.stack([padded.sum(), padding.sum()]).tolist()
    offsets = None if is_eager and added == 0 else (padding.cumsum(0) - padding).to(inp.device)
    links = routes.route_by_mask(mask, rows, offsets)
    return (
        routes.spread(inp, links, rows),
        routes.spread_weights(probs, links, rows),
        links,
        offsets,
        padded.to(inp.device),
    )


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows of `inp`, in float32. A token with no rows is zero.

    Args:
        row_id_map: From the function that made the rows.
        merging_probs: Weights, shaped like the routing map, which get a gradient. An "index" map without them sums
            nothing: it gives `k * tokens` rows, every token's first choice, then every token's second, and so on.
        restore_shape: Is checked against the result's, which the map knows.
        probs: The older name of `merging_probs`.
        pad_offsets: Is not needed, since the map includes the padding.
    """
    op = "moe_unpermute"
    _check_map_type(op, map_type)
    check_values(op, "inp", inp, ndim=2)
    check_type("row_id_map", row_id_map, Tensor)
    if row_id_map.dtype != torch.int32 or row_id_map.ndim != 3:
        raise ArgumentError(f"{op}: row_id_map is {row_id_map.dtype} {list(row_id_map.shape)}, expected moe_permute's")
    tokens, slots, _ = row_id_map.shape
    check_shape(op, "row_id_map", row_id_map, (tokens, slots, 2), inp.device)
    if probs is not None and merging_probs is not None:
        raise ArgumentError(f"{op}: got both merging_probs and probs, which is its older name")
    if pad_offsets is not None:
        check_integers(op, "pad_offsets", pad_offsets)
        check_shape(op, "pad_offsets", pad_offsets, (slots,), pad_offsets.device)
    weights = merging_probs if probs is None else probs
    if weights is not None:
        _check_probs(op, "merging_probs", weights, (tokens, slots), inp.device)
    elif map_type == "index":
        row_id_map = row_id_map.transpose(0, 1).reshape(slots * tokens, 1, 2)
    shape = (row_id_map.shape[0], inp.shape[1])
    if restore_shape is not None and tuple(restore_shape) != shape:
        raise ShapeError(f"{op}: restore_shape is {list(restore_shape)}, but the map and inp give {list(shape)}")
    return routes.combine(inp, row_id_map, weights)


def _chunk_routes(op: str, inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    check_values(op, "inp", inp, ndim=2)
    for name, tensor in (("split_sizes", split_sizes), ("sorted_index", sorted_index)):
        check_integers(op, name, tensor)
        check_shape(op, name, tensor, (split_sizes.numel(),), tensor.device)
    if (
        split_sizes.is_cpu and sorted_index.is_cpu and not torch.compiler.is_compiling()
    ):  # a GPU would have to be waited for
        counts, order = split_sizes.tolist(), sorted_index.tolist()
        if sum(counts) != len(inp) or min(counts, default=0) < 0:
            raise ArgumentError(f"{op}: split_sizes is {counts}, which does not share out {len(inp)} rows")
        if sorted(order) != list(range(len(order))):
            raise ArgumentError(f"{op}: sorted_index is {order}, expected each of the {len(order)} chunks once")
    sizes, index = split_sizes.to(inp.device, torch.int64), sorted_index.to(inp.device, torch.int64)
    new_ends = sizes.scatter(0, index, sizes[index].cumsum(0))
    return routes.route_chunks(sizes, new_ends - sizes.cumsum(0), inp.shape[0])


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts the rows of `inp` into chunks of `split_sizes`. Output chunk `i` is input chunk `sorted_index[i]`."""
    return routes.spread(inp, _chunk_routes("moe_sort_chunks_by_index", inp, split_sizes, sorted_index), inp.shape[0])


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs`, which has one value a row."""
    op = "moe_sort_chunks_by_index_with_probs"
    links, rows = _chunk_routes(op, inp, split_sizes, sorted_index), inp.shape[0]
    _check_probs(op, "probs", probs, (rows,), inp.device)
    return routes.spread(inp, links, rows), routes.spread_weights(probs[:, None], links, rows)
