"""`te.ops`, against plain PyTorch and against the layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from layers import assert_all_same, every_recipe, randomised, run, without_noise
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.pytorch import ops


def gated(function):
    return lambda x: function(x[..., :4]) * x[..., 4:]


def gelu(x):
    return F.gelu(x, approximate="tanh")


def qgelu(x):
    return x * torch.sigmoid(1.702 * x)


def srelu(x):
    return x.relu().square()


def clamped(x):
    a, b = x[..., :4].clamp(max=0.5), x[..., 4:].clamp(-0.5, 0.5)
    return a * torch.sigmoid(2 * a) * (b + 3)


PLAIN = [
    (ops.GELU(), gelu),
    (ops.QGELU(), qgelu),
    (ops.ReLU(), F.relu),
    (ops.SReLU(), srelu),
    (ops.SiLU(), F.silu),
    (ops.GLU(), gated(torch.sigmoid)),
    (ops.GEGLU(), gated(gelu)),
    (ops.QGEGLU(), gated(qgelu)),
    (ops.ReGLU(), gated(F.relu)),
    (ops.SReGLU(), gated(srelu)),
    (ops.SwiGLU(), gated(F.silu)),
    (ops.SwiGLU(glu_interleave_size=2), lambda x: F.silu(x[..., [0, 1, 4, 5]]) * x[..., [2, 3, 6, 7]]),
    (ops.ClampedSwiGLU(limit=0.5, alpha=2, glu_linear_offset=3), clamped),
    (ops.L2Normalization(eps=0.1), lambda x: x / (x.square().sum(-1, keepdim=True) + 0.1).sqrt()),
    (ops.Reshape([-1, 4]), lambda x: x.reshape(-1, 4)),
    (ops.ConstantScale(1.5), lambda x: 1.5 * x),
    (ops.Dropout(0.5).eval(), lambda x: x),
    *[(kind(), lambda x: x) for kind in (ops.Identity, ops.Quantize, ops.AllReduce, ops.AllGather, ops.ReduceScatter)],
]


def assert_close_with_gradients(actual, expected, inputs):
    grad = torch.randn_like(expected)
    for got, wanted in zip(*([y, *torch.autograd.grad(y, inputs, grad)] for y in (actual, expected)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("operation", "plain"), PLAIN, ids=[type(operation).__name__ for operation, _ in PLAIN])
def test_an_operation_matches_pytorch(operation, plain):
    x = torch.randn(3, 5, 8, requires_grad=True)

    assert_close_with_gradients(operation(x), plain(x), [x])
    assert list(operation.state_dict()) == ["_extra_state"]


def residual_mlp(**options):
    return randomised(
        ops.Sequential(
            ops.MakeExtraOutput(),
            ops.LayerNorm(16, **options),
            ops.Linear(16, 24, **options),
            ops.SwiGLU(),
            ops.BasicLinear(12, 16, **options),
            torch.nn.Tanh(),
            ops.Bias(16, **options),
            ops.AddExtraInput(),
        )
    )


def test_a_sequence_with_extra_tensors_matches_pytorch():
    model, x, extra = residual_mlp(), *torch.randn(2, 5, 16, requires_grad=True)
    gain, shift, w1, b1, w2, b2 = model.parameters()
    a, b = F.linear(F.layer_norm(x, [16], gain, shift), w1, b1).chunk(2, -1)

    y, branch = model(x, extra)

    assert branch is x
    assert_close_with_gradients(y, F.linear(F.silu(a) * b, w2).tanh() + b2 + extra, [x, extra, *model.parameters()])
    with pytest.raises(ValueError, match="0 extra inputs, expected 1"):
        model(x)


def mlp():
    return ops.Sequential(ops.RMSNorm(64), ops.Linear(64, 80), ops.GEGLU(), ops.Linear(40, 64))


def with_parameters_of(source, model):
    for ours, theirs in zip(model.parameters(), source.parameters(), strict=True):
        ours.data = theirs.detach().clone()
    return model


@every_recipe
def test_a_sequence_has_the_bits_of_the_fused_layer_with_and_without_fusion(make_recipe):
    layer = randomised(te.LayerNormMLP(64, 40, normalization="RMSNorm", activation="geglu"))
    fused, hooked, calls = with_parameters_of(layer, mlp()), with_parameters_of(layer, mlp()), []
    for operation in hooked:
        operation.register_forward_hook(lambda operation, *_: calls.append(operation))
    x, grad = torch.randn(2, 33, 64)

    expected = run(layer, x, grad, without_noise(make_recipe))

    for model in (fused, hooked):
        assert_all_same(run(model, x, grad, without_noise(make_recipe)), expected)
    assert calls == list(hooked)


def test_a_sequence_makes_one_autograd_node_for_each_product():
    with te.autocast():
        y = mlp()(torch.randn(3, 64, requires_grad=True))

    node = y.grad_fn
    first = node.next_functions[0][0]
    assert type(first) is type(node)
    assert "AccumulateGrad" in first.next_functions[0][0].name()


def test_a_sequence_compiles_copies_and_leaves_the_meta_device():
    model = ops.Sequential(ops.Quantize(backward=True), ops.ConstantScale(3), *mlp(), ops.Dropout(0))
    x, grad = torch.randn(2, 9, 64)
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    assert_all_same(*(run(each, x, grad, recipe.MXFP8BlockScaling()) for each in (compiled, model)))

    deferred = residual_mlp(device="meta")
    assert deferred(*torch.empty(2, 5, 16, device="meta"))[0].shape == (5, 16)
    deferred.reset_parameters()
    assert deferred(*torch.randn(2, 5, 16))[0].isfinite().all()


def test_linear_has_transformer_engines_keys_and_pytorchs_first_weights():
    linear = ops.Linear(400, 50)
    keys = ["basic_ops.0.weight", "basic_ops.0._extra_state", "basic_ops.1.bias", "basic_ops.1._extra_state"]
    assert list(linear.state_dict()) == keys
    assert 0.049 < linear.weight.abs().max() <= 0.05
    assert not linear.bias.any()
    assert ops.Linear(4, 4, bias=False).bias is None

    linear.weight = torch.nn.Parameter(torch.ones(50, 400))

    assert_same(linear(torch.ones(400, dtype=torch.bfloat16)), torch.full((50,), 400.0))


def test_stored_weights_accumulate_into_main_grad():
    with te.quantized_model_init():
        linear = ops.Linear(8, 8, accumulate_into_main_grad=True)
    linear.weight.main_grad = torch.ones(8, 8)

    te.autocast()(linear)(torch.ones(2, 8)).sum().backward()

    assert isinstance(linear.weight, te.QuantizedTensor)
    torch.testing.assert_close(linear.weight.main_grad, torch.full((8, 8), 3.0))


def test_experts_take_counts_and_probabilities_as_extra_inputs():
    model = randomised(ops.Sequential(ops.GroupedLinear(2, 8, 8), ops.ScaledSwiGLU()))
    x, probs = torch.randn(5, 8, requires_grad=True), torch.rand(5, requires_grad=True)
    w0, b0, w1, b1 = model.parameters()
    expected = gated(F.silu)(torch.cat([F.linear(x[:2], w0, b0), F.linear(x[2:], w1, b1)])) * probs[:, None]

    assert_close_with_gradients(model(x, torch.tensor([2, 3]), probs), expected, [x, probs, w0, b1])


@pytest.mark.parametrize(("forward", "backward"), [(True, False), (False, True)])
def test_quantize_rounds_as_the_recipe_does(forward, backward):
    x, grad = torch.randn(2, 5, 64)

    y, dx = run(ops.Quantize(forward, backward), x, grad, recipe.Float8CurrentScaling())

    assert_same(y, nybble.quantize(x, "fp8").dequantize() if forward else x)
    assert_same(
        dx, nybble.quantize(grad, nybble.scheme("fp8").replace(format="e5m2")).dequantize() if backward else grad
    )


def test_an_in_place_sum_lands_in_the_extra_input():
    x, extra = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)

    ops.AddExtraInput(in_place=True)(x, extra).sum().backward()

    assert [extra.tolist(), x.grad.tolist(), extra.grad.tolist()] == [[2] * 3, [1] * 3, [1] * 3]


def test_sequences_slice_and_join():
    model = mlp()
    joined = model[:1] + model[1:]

    assert type(joined) is ops.Sequential
    assert list(joined) == list(model)
    assert list(ops.Sequential({"gate": ops.GELU()}).state_dict()) == ["gate._extra_state"]
