"""Helpers for tests of layers."""

import pytest
import torch
from support import assert_product, assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe

every_recipe = pytest.mark.parametrize("make_recipe", recipe.RECIPES.values(), ids=recipe.RECIPES)


def run(layer, x, grad, chosen, **options):
    """The output, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    with te.autocast(recipe=chosen):
        y = layer(x, **options)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def without_noise(make_recipe):
    return make_recipe(disable_stochastic_rounding=True) if make_recipe is recipe.NVFP4BlockScaling else make_recipe()


def decoded_operands(chosen, x, w, dy, multipliers=(1.0, 1.0, 1.0)):
    """For y, dx and dw: the two operands, each quantized on its own along the sum, and decoded."""
    schemes = chosen.schemes()

    def decoded(role, copy, matrix):
        scheme = schemes[role][copy]
        multiplier = torch.tensor([multipliers[list(schemes).index(role)]])
        delayed = nybble.DelayedScale(multiplier, torch.zeros(1)) if chosen.delayed() else None
        lines = (matrix.T if copy else matrix).detach().contiguous()
        q = nybble.quantize(lines, scheme, delayed=delayed)
        # A product sums over transformed values, padding included.
        q.scheme, q.shape = (
            scheme.replace(hadamard=False),
            (len(lines), q.data.shape[1] * 2) if scheme.hadamard else q.shape,
        )
        return q.dequantize()

    return [
        (decoded("input", 0, x), decoded("weight", 0, w)),
        (decoded("gradient", 0, dy), decoded("weight", 1, w)),
        (decoded("gradient", 1, dy), decoded("input", 1, x)),
    ]


def assert_matches_reference(layer, x, grad, chosen):
    scale = layer.state_dict().get("delayed_scaling.scale", torch.ones(3)).tolist()
    y, dx, dw, db = run(layer, x, grad, chosen)
    forward, dgrad, wgrad = decoded_operands(chosen, x.flatten(0, -2), layer.weight, grad.flatten(0, -2), scale)

    assert (y.shape, dx.shape) == (grad.shape, x.shape)
    assert_product(y.flatten(0, -2), *forward, layer.bias)
    assert_product(dx.flatten(0, -2), *dgrad)
    assert_product(dw, *wgrad)
    assert_product(db[None], torch.ones(1, grad.shape[:-1].numel()), grad.flatten(0, -2).T)


def snapshot(model):
    grads = {name + ".grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.clone() for name, tensor in (model.state_dict() | grads).items()}


def assert_same_records(actual, expected):
    """Two lists of dicts of tensors."""
    assert len(actual) == len(expected)
    for step, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.keys() == wanted.keys()
        for name in wanted:
            assert_same(got[name], wanted[name], f"{name} at step {step}")


def train(model, chosen, steps, forward=None, optimizer=None, features=64):
    """What each step leaves behind. The data grow from step to step, so that delayed scales keep moving."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    records = []
    for step in steps:
        x = (
            1.5**step
            * torch.randn(24, features, generator=torch.Generator(torch.get_default_device()).manual_seed(step))
        ).requires_grad_()
        optimizer.zero_grad()
        with te.autocast(recipe=chosen):
            y = (model if forward is None else forward)(x)
        y.square().mean().backward()
        optimizer.step()
        records.append(snapshot(model) | {"y": y.detach(), "dx": x.grad})
    return records


def two_layers(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(te.Linear(64, 64), torch.nn.ReLU(), te.Linear(64, 64))


def randomised(module):
    """Biases and norm weights start as constants, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def assert_all_same(actual, expected):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_same(got, wanted, f"result {index}")


class Routed(te.GroupedLinear):
    """Sends a third of the rows to one expert, none to the next and the rest to the last."""

    def __init__(self, in_features, out_features, **options):
        super().__init__(3, in_features, out_features, **options)

    def forward(self, x, is_first_microbatch=None):
        rows = x.flatten(0, -2).shape[0]
        return super().forward(x, [rows // 3, 0, rows - rows // 3], is_first_microbatch)


LAYERS = {
    "linear": lambda size, **options: te.Linear(size, size, **options),
    "split": lambda size, **options: te.LayerNormLinear(size, size, parameters_split=("q", "k"), **options),
    "norm_linear": lambda size, **options: te.LayerNormLinear(size, size, normalization="RMSNorm", **options),
    "mlp": lambda size, **options: te.LayerNormMLP(size, 40, activation="swiglu", **options),
    "grouped": lambda size, **options: Routed(size, size, **options),
    "stacked": lambda size, **options: Routed(size, size, single_grouped_weight=True, **options),
}
"""Each makes a layer with as many outputs as inputs."""

every_layer = pytest.mark.parametrize("kind", LAYERS)


def make_layer(kind, size=64, seed=0, **options):
    torch.manual_seed(seed)
    return randomised(LAYERS[kind](size, **options))


def matrices(layer):
    return [parameter for parameter in layer.parameters() if parameter.ndim > 1]
