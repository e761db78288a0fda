import copy

import pytest
import torch
import transformers
from layers import run, train
from support import assert_same
from torch import nn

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
