"""LayerNormLinear and LayerNormMLP: against plain PyTorch, and against the layers that they fuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpus import one_gpu
from layers import assert_all_same, assert_same_records, every_recipe, randomised, run
from torch import nn

import nybble.pytorch as te
from nybble import recipe
from nybble.pytorch.functional import passes
from nybble.pytorch.functional.activations import activate, nonlinearity

PLAIN = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}
GATES = dict(zip(["geglu", "qgeglu", "reglu", "sreglu", "swiglu"], PLAIN.values(), strict=True), glu=torch.sigmoid)
CLAMP = {"limit": 0.5, "alpha": 1.3, "glu_linear_offset": 0.25}


def plain_activation(name, x):
    if name in PLAIN:
        return PLAIN[name](x)
    a, b = x.chunk(2, -1)
    if name in GATES:
        return GATES[name](a) * b
    a, b = a.clamp(max=0.5), b.clamp(-0.5, 0.5)
    return a * torch.sigmoid(1.3 * a) * (b + 0.25)


def plain_norm(layer, p, x):
    gamma = p["layer_norm_weight"] + layer.zero_centered_gamma
    if layer.normalization == "RMSNorm":
        return F.rms_norm(x, gamma.shape, gamma, layer.eps)
    return F.layer_norm(x, gamma.shape, gamma, p["layer_norm_bias"], layer.eps)


def assert_matches_plain(layer, plain):
    """`plain(parameters, x)` gives the layer's results in float64."""
    x = torch.randn(2, 9, 48, requires_grad=True)
    doubles = {name: p.detach().double().requires_grad_() for name, p in [("x", x), *layer.named_parameters()]}
    actual, expected = (r if isinstance(r, tuple) else (r,) for r in (layer(x), plain(doubles, doubles["x"])))
    grads = [torch.randn_like(result) for result in actual]

    actual += torch.autograd.grad(actual, [x, *layer.parameters()], grads)
    expected += torch.autograd.grad(expected, list(doubles.values()), [grad.double() for grad in grads])

    torch.testing.assert_close(actual, tuple(result.float() for result in expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("options", [False, True])
def test_layernorm_linear_matches_plain_pytorch(normalization, options):
    flags = dict.fromkeys(["zero_centered_gamma", "return_bias", "return_layernorm_output"], options)
    layer = randomised(te.LayerNormLinear(48, 20, eps=1e-2, normalization=normalization, **flags))

    def plain(p, x):
        normalized = plain_norm(layer, p, x)
        y = normalized @ p["weight"].T
        return (y, p["bias"] * 1, normalized) if options else y + p["bias"]

    assert_matches_plain(layer, plain)


@pytest.mark.parametrize("activation", [*PLAIN, *GATES, "clamped_swiglu"])
@pytest.mark.parametrize("options", [False, True])
def test_layernorm_mlp_matches_plain_pytorch(activation, options):
    flags = dict.fromkeys(["zero_centered_gamma", "return_bias", "return_layernorm_output"], options)
    params = CLAMP if activation == "clamped_swiglu" else None
    layer = randomised(te.LayerNormMLP(48, 36, activation=activation, activation_params=params, **flags))

    def plain(p, x):
        normalized = plain_norm(layer, p, x)
        y = plain_activation(activation, normalized @ p["fc1_weight"].T + p["fc1_bias"]) @ p["fc2_weight"].T
        return (y, p["fc2_bias"] * 1, normalized) if options else y + p["fc2_bias"]

    assert_matches_plain(layer, plain)


class Unfused(nn.Module):
    """Separate layers with the parameters of a fused one, in the same order."""

    def __init__(self, fused):
        super().__init__()
        size, dtype = len(fused.layer_norm_weight), fused.layer_norm_weight.dtype
        self.norm = getattr(te, fused.normalization)(size, zero_centered_gamma=fused.zero_centered_gamma, dtype=dtype)
        shapes = [p.T.shape for p in fused.parameters() if p.ndim == 2]
        self.linears = nn.ModuleList(te.Linear(*shape, bias=fused.use_bias, params_dtype=dtype) for shape in shapes)
        self.activation = getattr(fused, "activation", None)
        for own, other in zip(self.parameters(), fused.parameters(), strict=True):
            own.data.copy_(other)

    def forward(self, x):
        y = self.linears[0](self.norm(x))
        return y if self.activation is None else self.linears[1](activate(y, nonlinearity(self.activation)))


def assert_has_unfused_bits(fused, chosen, leading, steps=2):
    unfused, size = Unfused(fused), len(fused.layer_norm_weight)
    for step in range(steps):
        x = (step + 1) * torch.randn(*leading, size, dtype=fused.layer_norm_weight.dtype)
        grad, results = None, []
        for layer in (fused, unfused):
            grad = torch.randn_like(layer(x)) if grad is None else grad
            torch.manual_seed(step)
            results.append(run(layer, x, grad, chosen))
        assert_all_same(*results)


FUSED = {
    "linear": lambda **options: te.LayerNormLinear(150, 70, **options),
    "rms_linear": lambda **options: te.LayerNormLinear(64, 96, normalization="RMSNorm", bias=False, **options),
    "gelu": lambda **options: te.LayerNormMLP(40, 150, zero_centered_gamma=True, **options),
    "swiglu": lambda **options: te.LayerNormMLP(128, 192, normalization="RMSNorm", activation="swiglu", **options),
}


@every_recipe
@pytest.mark.parametrize("make", FUSED.values(), ids=FUSED)
@pytest.mark.parametrize(
    ("dtype", "leading"),
    [(torch.bfloat16, (3, 100)), (torch.float32, (17,)), (torch.float16, ()), (torch.float32, (0,))],
)
def test_fusion_changes_no_bit(make_recipe, make, dtype, leading):
    assert_has_unfused_bits(randomised(make(params_dtype=dtype)), make_recipe(), leading)


@every_recipe
@pytest.mark.parametrize("make", FUSED.values(), ids=FUSED)
def test_copies_that_backward_makes_again_change_no_bit(make_recipe, make, monkeypatch):
    monkeypatch.setattr(passes, "MIN_REUSE_TO_REMAKE", 0)
    assert_has_unfused_bits(randomised(make(params_dtype=torch.bfloat16)), make_recipe(), (3, 45), steps=3)


@pytest.mark.parametrize("make_recipe", [recipe.Float8CurrentScaling, recipe.MXFP4BlockScaling])
@pytest.mark.parametrize("leading", [(33,), (1024,)])
def test_fusion_changes_no_bit_under_torch_autocast(make_recipe, leading):
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        assert_has_unfused_bits(randomised(te.LayerNormMLP(40, leading[0])), make_recipe(), leading)


@one_gpu
@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.MXFP8BlockScaling])
def test_fusion_changes_no_bit_on_a_gpu(gpu, make_recipe, monkeypatch):
    if make_recipe is recipe.DelayedScaling:
        monkeypatch.setattr(passes, "MIN_REUSE_TO_REMAKE", 0)
    with gpu.active(), torch.device(gpu.device):
        layer = te.LayerNormMLP(32, 48, activation="swiglu", params_dtype=torch.bfloat16)
        assert_has_unfused_bits(randomised(layer), make_recipe(), (20,), steps=1)


@every_recipe
def test_a_returned_norm_output_changes_nothing_else(make_recipe):
    layer, x = randomised(FUSED["gelu"]()), torch.randn(20, 40)
    returning = copy.deepcopy(layer)
    returning.return_layernorm_output = True

    with te.autocast(recipe=make_recipe()):
        assert_all_same(returning(x), (layer(x), Unfused(layer).norm(x)))


@pytest.mark.parametrize("frozen", ["x", "layer_norm", "x layer_norm", "fc1", "fc2", "x layer_norm fc1", "x weight"])
def test_frozen_tensors_change_no_other_gradient(frozen):
    layer, x, grad = randomised(FUSED["gelu"]()), torch.randn(20, 40), torch.randn(20, 40)
    expected = run(layer, x, grad, recipe.MXFP8BlockScaling())[1:]
    tensors = {"x": x, **dict(layer.named_parameters())}
    for name, tensor in tensors.items():
        tensor.requires_grad_(not any(word in name for word in frozen.split()))

    with te.autocast(recipe=recipe.MXFP8BlockScaling()):
        layer(x).backward(grad)

    for tensor, wanted in zip(tensors.values(), expected, strict=True):
        assert torch.equal(tensor.grad, wanted) if tensor.requires_grad else tensor.grad is None


@pytest.mark.cpu_only
@every_recipe
@pytest.mark.parametrize(("tokens", "ffn"), [(256, 512), (1024, 1024)])
def test_no_unquantized_norm_or_activation_is_kept(make_recipe, tokens, ffn):
    layer = te.LayerNormMLP(128, ffn, params_dtype=torch.bfloat16)
    x, saved = torch.randn(tokens, 128, dtype=torch.bfloat16, requires_grad=True), []

    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        te.autocast(recipe=make_recipe()),
    ):
        layer(x)

    wide = [t.shape for t in saved if t.dtype == torch.bfloat16 and not isinstance(t, nn.Parameter)]
    assert wide == [(tokens, 128), (tokens, ffn)]  # the norm's input and fc1's output
    codes = tokens * ffn + (0 if tokens >= 1024 else tokens * 128 + 2 * 128 * ffn)  # a large layer remakes the rest
    bytes_each = 0.58 if "fp4" in make_recipe.base else 1.04
    assert sum(t.nbytes for t in saved if t.dtype == torch.uint8) <= bytes_each * codes


def test_state_dicts_have_transformer_engines_keys_and_shapes():
    def shapes(layer):
        return [(key, list(value.shape)) for key, value in layer.state_dict().items()]

    assert shapes(te.LayerNormMLP(8, 12, activation="geglu")) == [
        *[("layer_norm_weight", [8]), ("layer_norm_bias", [8]), ("fc1_weight", [24, 8]), ("fc1_bias", [24])],
        *[("fc2_weight", [8, 12]), ("fc2_bias", [8]), ("_extra_state", [0])],
    ]
    split = te.LayerNormLinear(8, 6, bias=False, normalization="RMSNorm", parameters_split={"q_": 4, "k_": 2})
    assert shapes(split) == [
        ("layer_norm_weight", [8]),
        ("q_weight", [4, 8]),
        ("k_weight", [2, 8]),
        ("_extra_state", [0]),
    ]
    assert split.layer_norm_bias is None


def test_each_matrix_has_its_own_init_method():
    layer = te.LayerNormMLP(8, 8, init_method=nn.init.ones_, output_layer_init_method=nn.init.eye_, device="meta")

    layer.reset_parameters()

    ones, zeros = torch.ones(8), torch.zeros(8)
    expected = [ones, zeros, torch.ones(8, 8), zeros, torch.eye(8), zeros]
    assert_same_records([dict(enumerate(layer.parameters()))], [dict(enumerate(expected))])
