"""`te.quantize_weights` on nybble's own layers, embeddings and routers."""

import copy

import pytest
import torch
import transformers
from checkpoints import SIZES, TOKENS, tiny_model
from support import assert_same
from torch import nn

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.checkpoint.source import Source
from nybble.checkpoint.streaming import quantize_checkpoint
from nybble.pytorch.ptq.choice import Request

pytestmark = pytest.mark.cpu_only
LAYERS = {
    "linear": lambda: (te.Linear(64, 32), ()),
    "split": lambda: (te.LayerNormLinear(64, 96, parameters_split=("q", "k", "v"), bias=False), ()),
    "mlp": lambda: (te.LayerNormMLP(64, 96, activation="swiglu"), ()),
    "grouped": lambda: (te.GroupedLinear(3, 64, 32), ([20, 0, 12],)),
    "stacked": lambda: (te.GroupedLinear(2, 64, 32, single_grouped_weight=True), (torch.tensor([20, 12]),)),
    "block": lambda: (te.TransformerLayer(64, 128, 2).eval(), ()),
}


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("make_recipe", [recipe.NVFP4BlockScaling, recipe.Float8CurrentScaling, recipe.DelayedScaling])
def test_own_layers_serve_what_they_computed_in_training(kind, make_recipe):
    (layer, extra), x = LAYERS[kind](), torch.randn(16, 2, 64, requires_grad=True)
    with te.autocast(recipe=make_recipe()):
        y = layer(x, *extra)
    y.sum().backward()
    with torch.no_grad(), te.autocast(recipe=make_recipe()):
        expected = layer(x, *extra)

    te.quantize_weights(layer, make_recipe(), activations=True)

    assert all(parameter.ndim == 1 for parameter in layer.parameters())
    assert_near(layer(x, *extra), expected, 1e-4)
    assert torch.autograd.grad(layer(x, *extra).sum(), x)[0].any()


@pytest.mark.parametrize("kind", ["linear", "mlp", "stacked"])
def test_own_layers_calibrate_copy_reload_and_compile(kind):
    (layer, extra), x = LAYERS[kind](), torch.randn(32, 64)
    expected, batch = layer(x, *extra), dict(zip(("inp", "m_splits"), (x, *extra), strict=False))
    plain = te.quantize_weights(copy.deepcopy(layer), "nvfp4")
    other = te.quantize_weights(LAYERS[kind]()[0], "nvfp4")

    te.quantize_weights(layer, "nvfp4", calibration=batch, gptq=True)

    assert (layer(x, *extra) - expected).norm() < 0.8 * (plain(x, *extra) - expected).norm()
    other.load_state_dict(layer.state_dict())
    assert_same(torch.compile(copy.deepcopy(other), fullgraph=True, backend="aot_eager")(x, *extra), layer(x, *extra))


@pytest.mark.parametrize("scheme", nybble.SCHEMES)
def test_an_embedding_decodes_its_rows(scheme):
    layer, ids = nn.Embedding(300, 40), torch.tensor([[299, 0, 130], [17, 17, 128]])
    assert not te.packed_weights(te.quantize_weights(layer, scheme))

    te.quantize_weights(layer, scheme, include="*", activations=True)

    values = te.packed_weights(layer)["weight"].values
    assert_same(layer(ids), values.dequantize()[ids])
    assert_same(layer.bfloat16()(ids), values.dequantize("bfloat16")[ids])
    assert layer(ids[:0]).shape == (0, 3, 40)


def test_embeddings_and_routers_compile():
    body = te.quantize_weights(tiny_model("mixtral"), {"*.embed_tokens": "mxfp4", "*.gate": "fp8"}).model

    def route(ids):
        return body.layers[0].mlp.gate(body.embed_tokens(ids))[0]

    assert_same(torch.compile(route, fullgraph=True, backend="aot_eager")(TOKENS), route(TOKENS))


@pytest.mark.filterwarnings("ignore:.*(nybble|transformers).* read")
@pytest.mark.parametrize(
    ("family", "patterns"),
    [
        ("mixtral", ["*.embed_tokens", "*.gate"]),
        ("gpt_oss", ["*.router"]),
        ("llama4", ["*.router"]),
        ("gpt2", ["*.wte"]),
        ("gpt2", ["*.wte", "lm_head"]),
    ],
)
def test_named_embeddings_and_routers_are_packed_saved_and_opened(family, patterns, tmp_path):
    model, table = tiny_model(family), dict.fromkeys(patterns, "mxfp8")
    model.save_pretrained(tmp_path / "in")
    decoded = copy.deepcopy(model)

    te.quantize_weights(model, table).save_pretrained(tmp_path / "saved")
    quantize_checkpoint(Source(tmp_path / "in"), tmp_path / "streamed", Request(table))

    packed = {name: own["weight"] for name, layer in model.named_modules() if (own := te.packed_weights(layer))}
    assert len(packed) == len(patterns)
    for name, weight in packed.items():
        decoded.get_submodule(name).weight = nn.Parameter(weight.values.dequantize())
    for each in (model, te.from_pretrained(tmp_path / "saved"), te.from_pretrained(tmp_path / "streamed")):
        assert_near(each(TOKENS).logits, decoded(TOKENS).logits, 1e-4)


@pytest.mark.filterwarnings("ignore:.*only nybble")
@pytest.mark.parametrize(("family", "pattern"), [("gemma3_text", "*.embed_tokens"), ("glm4_moe", "*.mlp.gate")])
def test_a_packed_layers_other_buffers_survive_saving_and_opening(family, pattern, tmp_path):
    experts = {"first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, **SIZES, **experts)
    model = te.quantize_weights(transformers.AutoModelForCausalLM.from_config(config).eval(), {pattern: "fp8_row"})

    model.save_pretrained(tmp_path)

    assert_near(te.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits, 1e-5)
