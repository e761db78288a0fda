"""What collectives must give, from `nybble.quantize` and plain PyTorch in one process."""

import functools

import torch

import nybble

SCHEMES = [
    *nybble.SCHEMES,
    nybble.scheme("nvfp4", hadamard=True),
    nybble.scheme("nvfp4", four_over_six="mse"),
    nybble.scheme("nvfp4", rule="nvfp4_torchao", global_scope="row"),
    nybble.scheme("fp8_block", block=(1, 256), format="e5m2fnuz"),
    nybble.scheme("fp8", format="e4m3b15"),
]
COMBINE = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}


def inputs(size, count, dtype=torch.float32):
    """Every rank's tensor, with magnitudes that differ between ranks and along each."""
    generator = torch.Generator().manual_seed(count)
    spread = torch.linspace(0.1, 3, count)
    return [(torch.randn(count, generator=generator) * spread * (rank + 1)).to(dtype) for rank in range(size)]


def rounded(x, scheme):
    return x.float() if scheme is None or not x.numel() else nybble.quantize(x.reshape(-1), scheme).dequantize()


def rounded_in_shards(x, counts, scheme):
    """Each shard, padded to whole blocks, under the one tensor-wide scale."""
    shards = [torch.nn.functional.pad(shard, (0, -len(shard) % 256)) for shard in x.split(counts)]
    whole = rounded(torch.cat(shards), scheme)
    return [shard[:count] for shard, count in zip(whole.split([len(s) for s in shards]), counts, strict=True)]


def reduced(terms, op="sum", accumulate="float32"):
    total = functools.reduce(COMBINE[op], [term.to(getattr(torch, accumulate)) for term in terms]).float()
    return total / torch.full_like(total, len(terms)) if op == "avg" else total


def all_reduced(xs, scheme=None, op="sum", accumulate="float32"):
    return rounded(reduced([rounded(x, scheme) for x in xs], op, accumulate), scheme).to(xs[0].dtype)


def assert_same(got, expected, *case):
    assert got.dtype == expected.dtype, case
    torch.testing.assert_close(
        got.float(), expected.float(), rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{case}: {text}"
    )
