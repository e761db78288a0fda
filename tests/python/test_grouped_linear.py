"""GroupedLinear: against plain PyTorch, and against one Linear for each expert."""

import pytest
import torch
from gpus import one_gpu
from layers import assert_all_same, every_recipe, randomised, run, without_noise
from support import DTYPES, assert_same, threads
from torch import nn

import nybble.pytorch as te
from nybble import recipe


class OneByOne(nn.ModuleList):
    def __init__(self, grouped):
        sizes, dtype = (grouped.in_features, grouped.out_features), grouped.weight0.dtype
        super().__init__(te.Linear(*sizes, bias=grouped.use_bias, params_dtype=dtype) for _ in range(grouped.num_gemms))
        for own, other in zip(self.parameters(), grouped.parameters(), strict=True):
            own.data.copy_(other)

    def forward(self, x, m_splits):
        return torch.cat([layer(rows) for layer, rows in zip(self, x.split(m_splits), strict=True)])


def run_under(chosen, layer, x, grad, m_splits):
    x = x.detach().requires_grad_()
    with te.autocast(chosen is not None, recipe=chosen):
        y = layer(x, m_splits)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def assert_has_each_experts_bits(grouped, chosen, m_splits):
    separate, dtype = OneByOne(grouped), grouped.weight0.dtype
    for step in range(2):
        ranges = torch.repeat_interleave(4.0 ** torch.arange(len(m_splits)).remainder(3), torch.tensor(m_splits))[
            :, None
        ]
        x, grad = (
            (ranges * torch.randn(len(ranges), size)).to(dtype) for size in (grouped.in_features, grouped.out_features)
        )
        counts = torch.tensor(m_splits) if step else m_splits
        results = run_under(chosen, grouped, x, grad, counts), run_under(chosen, separate, x, grad, m_splits)
        if chosen is None and dtype != torch.float32:  # nybble's product, against PyTorch's
            torch.testing.assert_close(*results, rtol=2 * torch.finfo(dtype).eps, atol=1e-3)
        else:
            assert_all_same(*results)


@pytest.mark.parametrize("make_recipe", [None, *recipe.RECIPES.values()], ids=["plain", *recipe.RECIPES])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m_splits", [[33, 0, 1, 130, 7], [20]])
def test_each_expert_has_the_bits_of_a_linear_layer(make_recipe, dtype, m_splits):
    layer = randomised(te.GroupedLinear(len(m_splits), 72, 41, bias=dtype != torch.float16, params_dtype=dtype))
    assert_has_each_experts_bits(layer, make_recipe and without_noise(make_recipe), m_splits)


@one_gpu
@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.MXFP8BlockScaling])
def test_each_expert_has_the_bits_of_a_linear_layer_on_a_gpu(gpu, make_recipe):
    with gpu.active(), torch.device(gpu.device):
        layer = randomised(te.GroupedLinear(3, 32, 48, params_dtype=torch.bfloat16))
        assert_has_each_experts_bits(layer, make_recipe(), [5, 0, 18])


def test_unquantized_it_matches_plain_pytorch():
    layer, m_splits = randomised(te.GroupedLinear(3, 24, 10)), [7, 0, 5]
    x, grad = torch.randn(2, 6, 24), torch.randn(2, 6, 10)
    doubles = [t.detach().double().requires_grad_() for t in (x, *layer.parameters())]
    expert = torch.repeat_interleave(torch.tensor(m_splits)).view(2, 6)
    y = (
        torch.einsum("abk,abnk->abn", doubles[0], torch.stack(doubles[1::2])[expert])
        + torch.stack(doubles[2::2])[expert]
    )

    expected = [y, *torch.autograd.grad(y, doubles, grad.double())]

    torch.testing.assert_close(run_under(None, layer, x, grad, m_splits), [result.float() for result in expected])


@pytest.mark.parametrize("make_recipe", [None, *recipe.RECIPES.values()], ids=["plain", *recipe.RECIPES])
def test_a_stack_gives_what_separate_parameters_do(make_recipe):
    separate = randomised(te.GroupedLinear(3, 40, 24))
    stacked = te.GroupedLinear(3, 40, 24, single_grouped_weight=True, single_grouped_bias=True)
    parameters = list(separate.parameters())
    stacked.load_state_dict({"weight": torch.stack(parameters[::2]), "bias": torch.stack(parameters[1::2])})
    x, grad, results = torch.randn(30, 40), torch.randn(30, 24), []
    for layer in (separate, stacked):
        torch.manual_seed(1)
        results.append(run_under(make_recipe and make_recipe(), layer, x, grad, [19, 0, 11]))

    y, dx, *rest = results[0]
    assert_all_same(results[1], [y, dx, torch.stack(rest[::2]), torch.stack(rest[1::2])])


@pytest.mark.parametrize("make_recipe", [None, *recipe.RECIPES.values()], ids=["plain", *recipe.RECIPES])
@pytest.mark.parametrize("m_splits", [[0, 5, 3], [5, 3, 0], [0, 0, 0]])
@pytest.mark.parametrize("mode", ["autograd", "overwrite", "accumulate"])
def test_an_expert_without_tokens_gets_a_gradient_of_zero(make_recipe, m_splits, mode):
    layer = te.GroupedLinear(3, 32, 32, fuse_wgrad_accumulation=mode != "autograd")
    weights = [layer.weight0, layer.weight1, layer.weight2]
    for weight in weights:
        weight.main_grad = torch.full((32, 32), 7.0 if mode == "accumulate" else torch.nan)

    with te.autocast(make_recipe is not None, recipe=make_recipe and make_recipe()):
        y = layer(torch.randn(sum(m_splits), 32), m_splits, is_first_microbatch=mode == "overwrite" or None)
    y.sum().backward()

    assert y.shape == (sum(m_splits), 32)
    for index, (weight, rows) in enumerate(zip(weights, m_splits, strict=True)):
        gradient = weight.grad if mode == "autograd" else weight.main_grad
        assert gradient.isfinite().all()
        assert (gradient == (7 if mode == "accumulate" else 0)).all() == (rows == 0)
        assert (getattr(layer, f"bias{index}").grad == rows).all()


@every_recipe
def test_rows_beside_the_groups_reach_no_result(make_recipe):
    layer, results = te.GroupedLinear(3, 64, 16), []
    x, grad = torch.randn(20, 64), torch.randn(20, 16)
    for fill in (0, 0x7F, 0xFF):
        buffers = [torch.full((32, 4 * t.shape[1]), fill, dtype=torch.uint8).view(torch.float32) for t in (x, grad)]
        views = [buffer[:20].copy_(t) for buffer, t in zip(buffers, (x, grad), strict=True)]
        layer._nybble_states[""].delayed = None
        torch.manual_seed(1)
        results.append(run(layer, *views, make_recipe(), m_splits=[3, 0, 17]))

    assert_all_same(results[1], results[0])
    assert_all_same(results[2], results[0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("make_recipe", [recipe.Float8CurrentScaling, recipe.NVFP4BlockScaling])
def test_threads_change_no_bit(make_recipe):
    layer, m_splits = te.GroupedLinear(24, 160, 128), [400, *torch.randint(60, (23,)).tolist()]
    x, grad, results = torch.randn(sum(m_splits), 160), torch.randn(sum(m_splits), 128), []
    for count in (1, 3):
        with threads(count):
            torch.manual_seed(1)
            results.append(run(layer, x, grad, make_recipe(), m_splits=m_splits))

    assert_all_same(*results)


def test_experts_round_with_random_bits_of_their_own():
    layer = te.GroupedLinear(2, 32, 32, init_method=nn.init.eye_)
    x, grad = torch.randn(16, 32).repeat(2, 1), torch.randn(16, 32).repeat(2, 1)

    y, dx, *_ = run(layer, x, grad, recipe.NVFP4BlockScaling(), m_splits=[16, 16])

    assert_same(y[:16], y[16:])
    assert not torch.equal(dx[:16], dx[16:])


def test_biases_are_returned_as_a_list():
    layer = randomised(te.GroupedLinear(2, 8, 4, return_bias=True))

    y, biases = layer(torch.zeros(3, 8), [1, 2])

    assert list(layer.state_dict()) == ["weight0", "bias0", "weight1", "bias1", "_extra_state"]
    assert_all_same([y, *biases], [torch.zeros(3, 4), layer.bias0, layer.bias1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"m_splits": [4]}, ValueError, "m_splits has 1 entries, expected one for each of 2"),
        ({"m_splits": [1, 2]}, ValueError, r"m_splits is \[1, 2\].*4 rows"),
        ({"m_splits": [5, -1]}, ValueError, r"m_splits is \[5, -1\]"),
        ({"m_splits": [2.0, 2.0]}, TypeError, "expected a sequence of integers"),
        ({"m_splits": 4}, TypeError, "m_splits is 4"),
        ({"m_splits": None}, ValueError, "m_splits is None"),
        ({"m_splits": [2, 2], "out": torch.empty(4, 8)}, ValueError, "out is given"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        te.GroupedLinear(2, 8, 8)(torch.ones(4, 8), **arguments)
