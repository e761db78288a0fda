import copy
import functools
import pickle

import pytest
import torch
import transformers
from layers import run, train
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe


def small_model():
    return nn.Sequential(
        nn.LayerNorm(32, bias=False), nn.LayerNorm(32, elementwise_affine=False), nn.Linear(32, 16), nn.Linear(16, 2)
    )


def test_conversion_keeps_parameters_and_state_dicts():
    model, other, x = small_model(), small_model(), torch.randn(5, 32)
    parameters = list(model.parameters())

    assert te.convert(te.convert(model)) is model
    model.load_state_dict(other.state_dict(), strict=True)

    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert isinstance(model[2], nn.Linear)
    assert_same(model(x), other(x))
    with te.autocast():
        assert 0 < (model(x) - other(x)).norm() < 0.1 * other(x).norm()
    train(model, recipe.DelayedScaling(), range(2), features=32)
    other.load_state_dict(te.plain_state_dict(model), strict=True)
    assert_same(model(x), other(x))


@pytest.mark.parametrize("make_recipe", recipe.RECIPES.values())
def test_conv1d_computes_what_a_linear_layer_does(make_recipe):
    conv = te.convert(transformers.pytorch_utils.Conv1D(24, 40))
    layer = te.Linear(40, 24, init_method=lambda w: w.copy_(conv.weight.T))
    x, grad = torch.randn(2, 9, 40), torch.randn(2, 9, 24)
    results = []
    for module in (conv, layer):
        torch.manual_seed(1)
        results.append(run(module, x, grad, make_recipe()))

    assert results[0][2].is_contiguous()
    results[0][2] = results[0][2].T
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected)


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "gpt2": (
        transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
        ["transformer.wte", "transformer.wpe", "lm_head"],
    ),
    "llama": (transformers.LlamaConfig(**SIZES, intermediate_size=48), ["model.embed_tokens", "lm_head"]),
}


@pytest.mark.parametrize(("config", "left"), MODELS.values(), ids=MODELS)
def test_hugging_face_models_train_with_their_own_checkpointing(config, left, caplog):
    model = te.convert(transformers.AutoModelForCausalLM.from_config(config)).train()
    checkpointed, tokens = copy.deepcopy(model), torch.randint(50, (2, 12))
    checkpointed.gradient_checkpointing_enable()

    for each in (model, checkpointed):
        torch.manual_seed(1)
        with te.autocast(recipe=recipe.NVFP4BlockScaling()):
            loss = each(tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    assert list(te.unquantized(model)) == [name + ".weight" for name in left]
    assert all(name in caplog.text for name in left)
    assert type(model.lm_head) is nn.Linear
    for a, b in zip(model.parameters(), checkpointed.parameters(), strict=True):
        assert_same(a.grad, b.grad)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_heads_routers_and_special_layers_are_left_and_reported():
    def build():
        moe = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])})
        return nn.ModuleDict(
            {"moe": moe, "lm_head": nn.Linear(8, 9), "own": Doubling(8, 8), "attention": nn.MultiheadAttention(8, 2)}
        )

    always = ["own.weight", "attention.in_proj_weight", "attention.out_proj.weight"]
    assert list(te.unquantized(te.convert(build()))) == ["moe.gate.weight", "lm_head.weight", *always]
    chosen = te.convert(build(), include=["*.gate", "lm_head"], exclude="moe.experts.1")
    assert list(te.unquantized(chosen)) == ["moe.experts.1.weight", *always]
    with pytest.raises(ValueError, match="'lm_haed', which names no module"):
        te.convert(build(), include="lm_haed")


def test_pytorchs_encoder_does_not_bypass_its_layers_in_inference():
    block, x = te.convert(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)).eval(), torch.randn(2, 5, 32)

    with torch.no_grad():
        plain = block(x)
        with te.autocast(recipe=recipe.MXFP4BlockScaling()):
            assert (block(x) - plain).abs().max() > 1e-3


def test_parametrizations_come_and_go_and_the_class_makes_new_layers():
    model = nn.Sequential(*(nn.utils.parametrizations.weight_norm(m) for m in (nn.Linear(32, 8), nn.Conv1d(4, 4, 1))))
    layer, x = te.convert(model)[0], torch.randn(4, 32)
    with te.autocast():
        before = layer(x)
        nn.utils.parametrize.remove_parametrizations(layer, "weight")

        assert_same(layer(x), before)
        assert type(layer)(32, 5)(x).shape == (4, 5)
    assert not torch.equal(layer(x), before)
    assert {name.split(".")[0] for name in te.unquantized(model)} == {"1"}


MOE_SIZES = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": (transformers.MixtralConfig(**MOE_SIZES, num_local_experts=4), "mlp", "gate"),
    "qwen3": (transformers.Qwen3MoeConfig(**MOE_SIZES, num_experts=4, moe_intermediate_size=24), "mlp", "gate"),
    "gpt_oss": (transformers.GptOssConfig(**MOE_SIZES, num_local_experts=4), "mlp", "router"),
    "llama4": (transformers.Llama4TextConfig(**MOE_SIZES, num_local_experts=4), "feed_forward", "router"),
}
every_mixture = pytest.mark.parametrize(("config", "block", "router"), MIXTURES.values(), ids=MIXTURES)


class FirstResult(nn.Module):
    def __init__(self, config, block):
        super().__init__()
        self.block = getattr(transformers.AutoModelForCausalLM.from_config(config).model.layers[0], block)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def forward(self, x):
        result = self.block(x)
        return (result[0] if isinstance(result, tuple) else result).view(x.shape)


@every_mixture
def test_stacked_experts_are_converted_and_routers_left(config, block, router):
    plain = FirstResult(config, block)
    model, x, grad = copy.deepcopy(plain), torch.randn(2, 19, 32), torch.randn(2, 19, 32)
    parameters = list(model.parameters())

    te.convert(model)

    assert te.unquantized(model) == {f"block.{router}.weight": "a router"}
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_same(model(x), plain(x))
    expected = run(plain, x, grad, None)
    for got, wanted in zip(run(model, x, grad, recipe.MXFP8BlockScaling()), expected, strict=True):
        assert 0 <= (got - wanted).norm() < 0.12 * wanted.norm()
        assert got.is_contiguous()
    with te.autocast():
        assert not torch.allclose(model(x), plain(x), atol=1e-3)

    # Calibration takes the grouped path without quantizing.
    with te.autocast(False, calibrating=True):
        y = model(x.requires_grad_())
    torch.testing.assert_close([y, *torch.autograd.grad(y, [x, *parameters], grad)], expected, rtol=1e-4, atol=1e-4)
    assert model.state_dict()["block.experts.down_proj_delayed_scaling.scale"].shape == (4 * 3,)
    plain.load_state_dict(te.plain_state_dict(pickle.loads(pickle.dumps(model))))


@every_mixture
def test_a_router_is_converted_if_a_pattern_names_it(config, block, router):
    plain, x = getattr(FirstResult(config, block).block, router), torch.randn(9, 32)
    model = te.convert(nn.ModuleDict({"router": copy.deepcopy(plain)}), include="router")
    twin = te.Linear(32, 4, bias=getattr(plain, "bias", None) is not None)
    twin.load_state_dict(plain.state_dict())
    logits = 1 if block == "feed_forward" else 0

    assert te.unquantized(model) == {}
    assert_same(model.router(x)[logits], plain(x)[logits])
    with te.autocast():
        assert_same(model.router(x)[logits], twin(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("name", "wrap"), [("gpt_oss", "compile"), ("llama4", "compile"), ("mixtral", "checkpoint")])
def test_converted_experts_compile_and_recompute(name, wrap):
    config, block, router = MIXTURES[name]
    model = te.convert(FirstResult(config, block), include=f"*.{router}")
    twin, x, chosen = copy.deepcopy(model), torch.randn(2, 19, 32), recipe.DelayedScaling()
    if wrap == "compile":
        twin = torch.compile(twin, fullgraph=True, backend="aot_eager")
    else:
        twin.block.forward = functools.partial(checkpoint, twin.block.forward, use_reentrant=False)

    for _ in range(2):
        torch.testing.assert_close(run(twin, x, x, chosen), run(model, x, x, chosen))


def test_a_converted_layer_cannot_be_excluded():
    model = te.convert(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))

    with pytest.raises(ValueError, match="exclude names '1', which already follows"):
        te.convert(model, exclude="1")
