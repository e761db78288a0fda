"""Shards that share their amaxes get the codes of the whole matrix, on every device. The ranks are made up."""

import pytest
import torch
from gpus import one_gpu
from support import VARIANTS, assert_same

import nybble
from nybble import _core
from nybble.pytorch.parallel.shards import Shard, join, parts_of


def joined(x, scheme, columnwise):
    """The plain buffer of `x`, from those of its two halves."""
    halves = [Shard(half, *((None, scheme) if columnwise else (scheme, None)), 0) for half in x.chunk(2)]
    amaxes = [list(_core.wide_amaxes(half.values, half.request(), False)) for half in halves]
    for copy in halves[0].shared_copies():
        amaxes[0][copy] = amaxes[1][copy] = torch.maximum(amaxes[0][copy], amaxes[1][copy])
    buffers = [
        _core.quantize_shard(half.values, half.request(), False, 0, True, *own)[columnwise]
        for half, own in zip(halves, amaxes, strict=True)
    ]
    whole = parts_of(scheme, *x.shape, columnwise)
    parts = parts_of(scheme, len(x) // 2, x.shape[1], columnwise)
    return join(torch.stack(buffers), parts, len(x) // 2, whole, buffers[0].new_zeros(whole[-1].end))


def assert_joins(scheme, columnwise, run=lambda function, *arguments: function(*arguments)):
    x = torch.randn(512, 40) * torch.rand(512, 1)
    x[-1] *= 50
    expected = nybble.quantize(x, scheme, axis="column" if columnwise else "row")

    buffer = run(joined, x, scheme, columnwise)

    wanted = expected.data, expected.scales, expected.stored_global
    for part, values in zip(parts_of(scheme, *x.shape, columnwise), wanted, strict=False):
        assert_same(part.of(buffer).flatten(), values.flatten().view(torch.uint8))


@pytest.mark.parametrize("columnwise", [False, True])
def test_joined_shards_are_the_whole_matrix_quantized(columnwise):
    for scheme in VARIANTS.values():
        assert_joins(scheme, columnwise)


@one_gpu
@pytest.mark.parametrize(("name", "columnwise"), [("fp8", False), ("fp8_row", True), ("nvfp4_rht", True)])
def test_a_gpu_gives_shards_the_cpus_bits(gpu, name, columnwise):
    scheme = VARIANTS[name]
    assert_joins(scheme, columnwise, gpu.run)

    def product(x):
        """`x.T @ x` or `x @ x.T`, from the joined buffer as products read it."""
        buffer = _core.buffer_for_gemm(joined(x, scheme, columnwise), scheme.native, x.shape, columnwise)
        table = _core.Recipe([scheme.native] * 6, None)
        if not columnwise:
            return _core.multiply_buffers(table, buffer, buffer, x.shape, False, None, (len(x),) * 2, "float32")
        out = x.new_empty(x.shape[1], x.shape[1])
        _core.weight_gradients(table, [(buffer, buffer, len(x), out, False)])
        return out

    x = torch.randn(64, 32)
    torch.testing.assert_close(gpu.run(product, x), product(x), atol=0.1, rtol=0.01)
