"""Tokens reach experts on other ranks, and come back, with the values that their senders quantized."""

import pytest
import ranks
import torch
from shared_layers import calls_of
from support import VARIANTS, assert_same

import nybble
import nybble.pytorch as te
from nybble.errors import ArgumentError, ShapeError

pytestmark = pytest.mark.cpu_only


def rounded(rows, scheme):
    return rows if scheme is None else nybble.quantize(rows, scheme).dequantize(rows.dtype)


def _round_trip(rank, size):
    counts = torch.randint(4, (size, 2 * size))
    counts[1] = counts[:, :2] = 0  # one rank sends nothing, and another receives nothing
    counts[0, 2] = 3
    rows = [torch.randn(int(own.sum()), 40).bfloat16() * 10**r for r, own in enumerate(counts)]

    def arrived(sent, rank):
        pieces = [own.split(count.tolist()) for own, count in zip(sent, counts, strict=True)]
        return torch.cat([own[expert] for expert in (2 * rank, 2 * rank + 1) for own in pieces])

    names = [name for name, scheme in VARIANTS.items() if "2d" not in name]
    places = [torch.arange(len(own)) + 1000 * r for r, own in enumerate(rows)]
    for scheme in (None, *(VARIANTS[name] for name in names)):
        exchange = te.ExpertExchange(counts[rank], scheme=scheme)
        x = rows[rank].clone().requires_grad_()
        received = exchange.dispatch(x)
        assert exchange.m_splits == counts[:, 2 * rank : 2 * rank + 2].sum(0).tolist()
        assert_same(received, arrived([rounded(own, scheme) for own in rows], rank))

        results = [-arrived(rows, r) for r in range(size)]
        order = torch.cat([arrived(places, r) for r in range(size)]).argsort()
        returned = torch.cat([rounded(own, scheme) for own in results])[order].split([len(own) for own in rows])[rank]
        assert_same(torch.autograd.grad(received, x, results[rank])[0], returned)
        y = results[rank].requires_grad_()
        combined = exchange.combine(y)
        assert_same(combined, returned)
        assert_same(torch.autograd.grad(combined, y, rows[rank])[0], received)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rows_and_gradients_arrive_as_their_senders_quantized_them(size):
    ranks.run(size, _round_trip)


def _options(rank, size):
    exchange, x = te.ExpertExchange([2, 2], None, "mxfp4", "mxfp8"), torch.randn(4, 64, requires_grad=True)
    with calls_of("all_to_all_single") as exchanged:
        exchange.dispatch(x).sum().backward()
    assert [call.args[1].nbytes for call in exchanged.call_args_list] == [4 * (32 + 2), 4 * (64 + 2)]
    assert_same(exchange.combine(exchange.dispatch(x, exact=True), exact=True), x)

    with pytest.raises(ShapeError, match="expected 4 rows"):
        exchange.dispatch(x[:3])
    with pytest.raises(ShapeError, match="tokens_per_expert is"):
        te.ExpertExchange([1, 2, 3])
    with pytest.raises(ArgumentError, match="scheme has blocks"):
        te.ExpertExchange([1, 2], scheme="fp8_block2d")


def test_each_direction_has_its_scheme():
    ranks.run(2, _options)
