"""te.LayerNorm and te.RMSNorm, and the differentiable functions behind norms and activations."""

import copy
import functools

import pytest
import torch
from fused_cases import activation_model, assert_rounded, in_float64, norm_model
from support import DTYPES, assert_same

import nybble
import nybble.pytorch as te
from nybble.fused import GateClamp
from nybble.pytorch.functional.activations import ACTIVATIONS, activate, nonlinearity

LAYERS = {te.LayerNorm: "layer", te.RMSNorm: "rms"}
MEANINGS = {"gelu": "gelu_tanh", "qgelu": "quick_gelu", "relu": "relu", "srelu": "squared_relu", "silu": "silu"}
GATED = dict(zip(("geglu", "qgeglu", "reglu", "sreglu", "swiglu"), MEANINGS.values(), strict=True), glu="sigmoid")


def randomized(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def outputs_and_gradients(function, x, grad, parameters=()):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, [x, *parameters], grad)


@pytest.mark.parametrize("layer_type", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("centered", [False, True])
def test_norms_match_float64(layer_type, dtype, centered):
    layer = randomized(layer_type(40, 1e-3, params_dtype=dtype, zero_centered_gamma=centered))
    x, grad = torch.randn(2, 3, 5, 40).to(dtype)
    model = functools.partial(norm_model, kind=LAYERS[layer_type], eps=1e-3, zero_centered_gamma=centered)

    found = outputs_and_gradients(layer, x, grad, layer.parameters())

    for actual, exact in zip(found, in_float64(model, grad, x, *layer.parameters()), strict=True):
        assert_rounded(actual, exact, dtype)


def test_several_dimensions_and_strided_gradients_match_pytorch():
    ours, theirs = te.LayerNorm((4, 6)), randomized(torch.nn.LayerNorm((4, 6)))
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(6, 4, 3).permute(2, 1, 0), torch.ones(()).expand(3, 4, 6)

    torch.testing.assert_close(*(outputs_and_gradients(n, x, grad, n.parameters()) for n in (ours, theirs)))


def test_a_frozen_weight_leaves_the_bias_its_gradient():
    layer = te.LayerNorm(8)
    layer.weight.requires_grad_(False)

    layer(torch.randn(3, 8)).sum().backward()

    assert layer.weight.grad is None
    assert_same(layer.bias.grad, torch.full((8,), 3.0))


@pytest.mark.parametrize("layer_type", LAYERS)
def test_the_result_has_the_type_of_autocast_or_else_of_the_weight(layer_type):
    layer = layer_type(8)
    x = torch.randn(3, 8, dtype=torch.float16, requires_grad=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()

    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float16, torch.float32)
    assert layer(x).dtype == torch.float32


@pytest.mark.parametrize(("layer_type", "keys"), [(te.LayerNorm, ["weight", "bias"]), (te.RMSNorm, ["weight"])])
def test_state_dicts_copies_and_the_meta_device(layer_type, keys):
    layer = layer_type(hidden_size=8, zero_centered_gamma=True, sequence_parallel=True, device="meta")
    assert layer(torch.empty(2, 8, device="meta")).is_meta
    layer.reset_parameters()

    assert list(layer.state_dict()) == [*keys, "_extra_state"]
    assert not layer.weight.any()
    assert layer.weight.sequence_parallel
    x = torch.randn(2, 8)
    assert_same(copy.deepcopy(layer)(x), layer_type(8)(x))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_mean_what_they_do_in_transformer_engine(name):
    params = {"limit": 1.0, "glu_linear_offset": 0.25} if name == "clamped_swiglu" else None
    meaning = {"name": (MEANINGS | GATED).get(name, "silu"), "gated": name not in MEANINGS}
    model = functools.partial(activation_model, **meaning, clamp=params and GateClamp(1.0, 1.702, 0.25))
    x, grad = torch.randn(3, 20), torch.randn(3, 10 if meaning["gated"] else 20)

    found = outputs_and_gradients(lambda x: activate(x, nonlinearity(name, params)), x, grad)

    for actual, exact in zip(found, in_float64(model, grad, x), strict=True):
        assert_rounded(actual, exact, torch.float32)


@pytest.mark.cpu_only
def test_a_compiled_graph_gives_eager_bits_for_any_number_of_tokens():
    norms = randomized(torch.nn.ModuleList([te.LayerNorm(16), te.RMSNorm(8)]))

    def block(x):
        return norms[1](activate(norms[0](x), nonlinearity("clamped_swiglu", {"limit": 2})))

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for tokens in (3, 5):
        x, grad = torch.randn(2, tokens, 16), torch.randn(2, tokens, 8)
        eager, traced = (outputs_and_gradients(f, x, grad, norms.parameters()) for f in (block, compiled))
        assert all(map(torch.equal, eager, traced))
    with torch.no_grad():
        assert_same(compiled(x), eager[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: te.LayerNorm(8)(torch.ones(2, 7)), nybble.ShapeError, r"\[2, 7\], expected \[..., 8\]"),
        (lambda: te.RMSNorm((2, 4))(torch.ones(4, 2)), nybble.ShapeError, r"end with \[2, 4\]"),
        (lambda: te.LayerNorm(8, hidden_size=8), nybble.ArgumentError, "both given"),
        (lambda: te.LayerNorm(), nybble.ArgumentTypeError, "normalized_shape"),
        (lambda: te.RMSNorm(8, eps=-1), nybble.ArgumentError, "eps is -1"),
        (lambda: te.RMSNorm(8, dtype=torch.int8), nybble.ArgumentTypeError, "dtype is torch.int8"),
        (lambda: te.RMSNorm(8)([1.0] * 8), nybble.ArgumentTypeError, "input is a list"),
        (lambda: activate(torch.ones(3), nonlinearity("swiglu")), nybble.ShapeError, "even last dimension"),
        (lambda: nonlinearity("mish"), nybble.ArgumentError, "activation is 'mish'"),
        (lambda: nonlinearity("swiglu", {"limit": 1}), nybble.ArgumentError, "has 'limit'"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("function", [lambda x: te.RMSNorm(2)(x), lambda x: activate(x, nonlinearity("silu"))])
def test_a_second_derivative_is_refused(function):
    x = torch.ones(2, requires_grad=True)

    with pytest.raises(nybble.ArgumentError, match="create_graph"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)
