"""Compares layers that ranks share with the same layers in one process."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from layers import without_noise

import nybble.pytorch as te
from nybble import recipe


def every_precision():
    return [None, *map(without_noise, recipe.RECIPES.values())]


def precision(chosen):
    return te.autocast(enabled=chosen is not None, recipe=chosen)


def share_of(whole, dimension, halves=1):
    """This rank's. Each of the `halves` is shared out on its own."""
    if dimension is None:
        return whole
    rank, size = dist.get_rank(), dist.get_world_size()
    return torch.cat([half.chunk(size, dimension)[rank] for half in whole.chunk(halves, dimension)], dimension)


def shares_of(parallel, whole_values, gated=False):
    """What each parameter of `parallel` has of the matching one of `whole_values`."""
    for (name, parameter), values in zip(parallel.named_parameters(), whole_values, strict=True):
        dimension = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
        yield share_of(values, dimension, 2 if gated and "fc1" in name else 1)


def paired(whole, parallel, gated=False):
    """Randomizes `whole`, with one huge element so that shards have unlike amaxes, and gives `parallel` its shares."""
    with torch.no_grad():
        for parameter in whole.parameters():
            parameter.add_(torch.randn_like(parameter) / parameter.shape[-1] ** 0.5).view(-1)[-1] = 1.7
        for parameter, values in zip(
            parallel.parameters(), shares_of(parallel, whole.parameters(), gated), strict=True
        ):
            parameter.copy_(values)
    return whole, parallel


def assert_near(actual, expected, tolerance, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    assert (actual - expected).norm() <= tolerance * expected.norm(), what


def assert_matches(whole, parallel, x, split, chosen=None, tolerance=1e-5, gated=False, call=None, **options):
    """`split` has the dimensions along which ranks share out the input and the output."""

    def passes(layer, function, x, grad):
        x = x.detach().requires_grad_()
        with precision(chosen):
            y = function(x, **options)
        grad = torch.randn_like(y) * torch.rand(y.shape[-1]) if grad is None else grad
        return grad, y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)

    grad, y, dx, *gradients = passes(whole, whole, x, None)
    call = parallel if call is None else call
    _, own_y, own_dx, *own = passes(parallel, call, share_of(x, split[0]), share_of(grad, split[1]))

    assert_near(own_y, share_of(y, split[1]), tolerance, f"output under {chosen}")
    assert_near(own_dx, share_of(dx, split[0]), tolerance, f"input gradient under {chosen}")
    expected = shares_of(parallel, gradients, gated)
    for (name, parameter), actual, wanted in zip(parallel.named_parameters(), own, expected, strict=True):
        if getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(actual)
        assert_near(actual, wanted, tolerance, f"gradient of {name} under {chosen}")


@contextlib.contextmanager
def calls_of(name):
    """Yields a mock that records the calls of a collective, and passes them on."""
    name = name if hasattr(dist, name) else {"all_gather_single": "all_gather_into_tensor"}[name]
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as spy:
        yield spy
