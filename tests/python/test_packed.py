"""Layers that keep only codes and scales."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GptOssConfig, Llama4TextConfig, MixtralConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.pytorch_utils import Conv1D

import nybble
import nybble.pytorch as te
from nybble.pytorch.models.packed import join_gate, matrices, round_inputs, split_gate
from nybble.tensor import with_parts_apart

SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_local_experts": 4, "experts_implementation": "eager"}
LAYERS = {
    "linear": lambda: nn.Linear(64, 40),
    "conv1d": lambda: Conv1D(40, 64),
    "mixtral": lambda: MixtralExperts(MixtralConfig(**SIZES)),
    "gpt_oss": lambda: GptOssExperts(GptOssConfig(**SIZES)),
    "llama4": lambda: Llama4TextExperts(Llama4TextConfig(**SIZES)),
}


def twins(kind, scheme, halves=False):
    """A packed layer, and a plain one with the same values."""
    torch.manual_seed(0)
    plain = LAYERS[kind]()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.2)
    layer, weights = copy.deepcopy(plain), {}
    for name, matrix in matrices(plain).items():
        if halves and name == "gate_up_proj":
            weights["gate_proj"], weights["up_proj"] = (nybble.quantize(x, scheme) for x in split_gate(plain, matrix))
            matrix.copy_(join_gate(plain, weights["gate_proj"].dequantize(), weights["up_proj"].dequantize()))
        else:
            weights[name] = nybble.quantize(matrix, scheme)
            matrix.copy_(weights[name].dequantize())
    return te.pack(layer, **weights), plain


def inputs(kind, tokens=8):
    x = torch.randn(tokens, 64, requires_grad=True)
    if kind not in ("mixtral", "gpt_oss"):
        return (x,)
    weights, chosen = torch.rand(tokens, 3).topk(2)  # expert 3 gets nothing
    return x, chosen, weights


def results(layer, arguments):
    y = layer(*arguments)
    biases = [parameter for name, parameter in layer.named_parameters() if "bias" in name]
    return y, *torch.autograd.grad(y.square().sum(), [arguments[0], *biases])


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "fp8_block2d", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_output_and_gradients_are_those_of_the_decoded_layer(kind, scheme, halves):
    layer, plain = twins(kind, scheme, halves)
    arguments = inputs(kind)

    assert_close(results(layer, arguments), results(plain, arguments))
    assert isinstance(layer, type(plain))
    assert all("bias" in name for name, _ in layer.named_parameters())


@pytest.mark.parametrize("kind", ["linear", "gpt_oss", "llama4"])
def test_a_packed_layer_compiles_whole(kind):
    layer, _ = twins(kind, "nvfp4", halves=True)
    arguments = inputs(kind)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    assert_close(results(compiled, arguments), results(layer, arguments))


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_conversions_and_copies_keep_codes_and_scales(scheme):
    layer, _ = twins("linear", scheme)
    x = torch.randn(3, 64).bfloat16()
    before = copy.deepcopy(layer.state_dict())
    layer.to(torch.bfloat16)
    torch.save(layer, file := io.BytesIO())
    refilled = copy.deepcopy(layer).to("meta")
    assert refilled(x.to("meta")).shape == (3, 40)
    assert refilled.weight.device.type == "meta"
    refilled.to_empty(device=x.device).load_state_dict(layer.state_dict())

    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    for name in before.keys() - {"bias"}:
        assert type(before[name]) is torch.Tensor
        torch.testing.assert_close(layer.state_dict()[name], before[name], rtol=0, atol=0)
    for other in (copy.deepcopy(layer), refilled, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(x), layer(x))


def test_the_backward_pass_keeps_only_the_packed_weight():
    q = with_parts_apart(nybble.quantize(torch.randn(40, 64), "nvfp4"))
    layer = te.pack(nn.Linear(64, 40, bias=False), weight=te.PackedWeight(q, nybble.scheme("nvfp4")))
    x = torch.randn(2, 5, 64, requires_grad=True)
    saved = []

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    y.sum().backward()

    assert {t.data_ptr() for t in saved} == {q.data.data_ptr(), q.scales.data_ptr(), q.stored_global.data_ptr()}
    assert_close([y, x.grad], [nybble.linear(nybble.quantize(x, "nvfp4"), q), q.dequantize().sum(0).expand_as(x)])


@pytest.mark.parametrize(("scheme", "form"), [("fp8", "multiplier"), ("nvfp4", "multiplier"), ("nvfp4", "divisor")])
def test_a_static_scale_saturates_and_keeps_nan(scheme, form):
    q = nybble.quantize(torch.eye(32), "mxfp4")
    scale = torch.tensor(4.0 if form == "divisor" else 0.25)
    layer = te.pack(nn.Linear(32, 32, bias=False), weight=te.PackedWeight(q, nybble.scheme(scheme), scale, form))
    x = torch.full((4, 32), 1.5)
    x[1], x[2, 0], x[3, 0] = -1e9, math.nan, math.inf

    y = layer(x)

    assert y[0].eq(1.5).all()
    assert y[1].eq(-0.25 * (448 if scheme == "fp8" else 2688)).all()
    assert y[2:].isnan().all()
    assert layer(x[:0]).shape == (0, 32)


@pytest.mark.parametrize("tokens", [0, 3, 200])
@pytest.mark.parametrize("kind", ["linear", "mixtral"])
def test_bfloat16_gradients_are_as_close_as_their_type_allows(kind, tokens):
    layer, plain = twins(kind, "nvfp4")
    x, *routing = inputs(kind, tokens)
    narrow = x.detach().bfloat16().requires_grad_()

    layer.bfloat16()(narrow, *routing).sum().backward()

    assert narrow.grad.shape == x.shape
    if tokens:
        plain(x, *routing).sum().backward()
        assert (narrow.grad - x.grad).norm() < 2**-6 * x.grad.norm()


def test_inputs_can_be_rounded_to_another_scheme_afterwards():
    q, x = nybble.quantize(torch.randn(40, 256), "nvfp4"), torch.randn(5, 256)
    layer = te.pack(nn.Linear(256, 40, bias=False), weight=te.PackedWeight(q, "nvfp4", torch.tensor(0.01)))

    round_inputs(layer, nybble.scheme("mxint8"))

    torch.testing.assert_close(layer(x), nybble.quantize(x, "mxint8").dequantize() @ q.dequantize().T)
    assert "weight_input_scale" not in layer.state_dict()


def test_torch_autocast_chooses_the_output_type():
    layer, plain = twins("linear", "mxfp4")
    x = torch.randn(3, 64, requires_grad=True)

    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()

    torch.testing.assert_close(y, plain(x.bfloat16().float()).bfloat16())
    assert x.grad.dtype == torch.float32


def test_a_converted_layer_can_be_packed():
    layer = te.convert(nn.Linear(64, 40))
    q = with_parts_apart(nybble.quantize(layer.weight, "mxfp4"))

    te.pack(layer, weight=q)

    assert layer.state_dict().keys() == {"weight_codes", "weight_scales", "bias"}
    assert te.packed_weights(layer)["weight"].values.data is q.data


def test_what_does_not_fit_is_refused():
    layer, q = nn.Linear(64, 40), nybble.quantize(torch.ones(40, 64), "nvfp4")
    with pytest.raises(nybble.ShapeError, match=r"weight has shape \[40, 64\], expected \[64, 40\]"):
        te.pack(nn.Linear(40, 64), weight=q)
    with pytest.raises(nybble.ArgumentError, match=r"\['w'\], expected \['weight'\]"):
        te.pack(layer, w=q)
    with pytest.raises(nybble.ArgumentError, match="max_norm"):
        te.pack(nn.Embedding(40, 64, max_norm=1.0), weight=q)
    with pytest.raises(nybble.ArgumentError, match="input_scale is 0"):
        te.PackedWeight(q, nybble.scheme("nvfp4"), torch.tensor(0.0))
    with pytest.raises(nybble.ArgumentError, match="input_scale needs"):
        te.PackedWeight(q, nybble.scheme("mxfp4"), torch.tensor(1.0))
    with pytest.raises(nybble.NybbleError, match="is packed"):
        F.linear(torch.ones(64), te.pack(layer, weight=q).weight)
