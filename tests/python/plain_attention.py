"""Attention and rotary embeddings from their definitions, in float64, with nothing of nybble's."""

import math

import torch


def assert_close(actual, expected, tolerance=2e-5, what=""):
    """Relative to the largest expected value, or to 1."""
    assert actual.shape == expected.shape, what
    scale = max(expected.abs().max().item(), 1) if expected.numel() else 1
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )


def assert_same_function(actual, expected, inputs, tolerance=2e-5):
    """Two outputs, and the gradients that each gives to `inputs`."""
    assert_close(actual, expected, tolerance, "output")
    grad = torch.randn_like(actual)
    grads = (torch.autograd.grad(y, inputs, grad.to(y.dtype), materialize_grads=True) for y in (actual, expected))
    for index, (got, wanted) in enumerate(zip(*grads, strict=True)):
        assert_close(got, wanted, tolerance, f"gradient {index}")


def totals(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def rotate(x, angles, interleaved=False):
    """`angles` broadcasts to the channels of `x` that turn."""
    count = angles.shape[-1]
    turning, rest = x.double().split([count, x.shape[-1] - count], -1)
    if interleaved:
        partners = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-turning[..., count // 2 :], turning[..., : count // 2]], -1)
    return torch.cat([turning * angles.double().cos() + partners * angles.double().sin(), rest], -1)


def scores_of(q, k, window=(-1, -1), bottom_right=False, bias=0, slopes=None, scale=None):
    """[heads, queries, keys] of one sequence, whose `q` and `k` are [tokens, heads, channels]."""
    keys = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("ihd,jhd->hij", q.double(), keys) * (scale or 1 / math.sqrt(q.shape[-1])) + bias
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + (len(k) - len(q)) * bottom_right)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window)
    return scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)


def attend(q, k, v, sinks=None, dropout_factors=1, **options):
    """[queries, heads * channels] of one sequence."""
    scores = scores_of(q, k, **options)
    sinks = torch.full([q.shape[1]], -1e300, dtype=torch.float64) if sinks is None else sinks.double()
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
    values = v.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.einsum("hij,jhd->ihd", weights * dropout_factors, values).flatten(1)
