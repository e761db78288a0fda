import copy
import gc
import weakref

import pytest
import torch
from checkpoints import CONFIGS, TOKENS, tiny_model
from layers import train
from support import assert_same, assert_same_quantized
from torch import nn

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.fitting import fit

pytestmark = pytest.mark.cpu_only
TEXT = torch.randint(64, (16, 24), generator=torch.Generator().manual_seed(0), device="cpu")
LAYER = "model.layers.0."


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))


def schemes_of(model):
    weights = {name.removeprefix(LAYER): te.packed_weights(module) for name, module in model.named_modules()}
    return {name: next(iter(own.values())).values.scheme for name, own in weights.items() if own}


def weight_of(layer):
    return te.packed_weights(layer)["weight"]


@pytest.mark.parametrize("name", nybble.SCHEMES)
def test_only_codes_and_scales_are_kept(name):
    model, x = mlp(), torch.randn(5, 64)
    expected, old = fit(model[0].weight.detach(), name), weakref.ref(model[0].weight)

    assert te.quantize_weights(model, name) is model

    gc.collect()
    assert old() is None
    assert [name for name, _ in model.named_parameters()] == ["0.bias", "2.bias"]
    assert_same_quantized(weight_of(model[0]).values, expected)
    torch.testing.assert_close(model[0](x), x @ expected.dequantize().T + model[0].bias)


@pytest.mark.parametrize("family", CONFIGS)
def test_heads_embeddings_and_routers_are_left_and_reported(family, caplog):
    model, original = te.quantize_weights(tiny_model(family), "mxfp8"), tiny_model(family)

    left = [name for name, x in model.named_parameters() if x.ndim >= 2 and not name.endswith("bias")]
    assert all(name.split(".")[-2] in ("embed_tokens", "wte", "wpe", "lm_head", "gate", "router") for name in left)
    assert all(name in caplog.text for name in left)
    assert 0 < (model(TOKENS).logits - original(TOKENS).logits).norm() < 0.15 * original(TOKENS).logits.norm()
    assert model.generate(TOKENS[:1], max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (1, 15)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_pattern_that_spells_out_the_most_wins(order):
    table = {"*": "nvfp4", "*.self_attn": "fp8_row", "*.self_attn.o_proj": None, "*mlp*": "mxfp4", "lm_head": "mxfp8"}

    model = te.quantize_weights(tiny_model("mixtral"), dict(order(table.items())))

    expected = {f"self_attn.{x}_proj": "fp8_row" for x in "qkv"} | {"mlp.experts": "mxfp4", "lm_head": "mxfp8"}
    assert schemes_of(model) == {name: nybble.scheme(scheme) for name, scheme in expected.items()}


def test_include_and_exclude_mean_what_they_do_to_convert():
    model = te.quantize_weights(tiny_model("llama"), "fp8", include="lm_head", exclude=["*.self_attn", "*.down_proj"])
    assert list(schemes_of(model)) == ["mlp.gate_proj", "mlp.up_proj", "lm_head"]


def test_layers_that_vllm_fuses_share_a_global_scale():
    model = tiny_model("llama")
    attention = model.model.layers[0].self_attn
    amaxes = [getattr(attention, f"{x}_proj").weight.abs().max().item() for x in "qkvo"]

    te.quantize_weights(model, "nvfp4")

    stored = [weight_of(getattr(attention, f"{x}_proj")).values.stored_global.item() for x in "qkvo"]
    assert stored == [max(amaxes[:3])] * 3 + amaxes[3:]


@pytest.mark.parametrize("make_recipe", recipe.RECIPES.values(), ids=recipe.RECIPES)
def test_a_trained_model_is_served_with_the_codes_of_training(make_recipe):
    model, x = te.convert(mlp()), torch.randn(7, 64)
    train(model, make_recipe(), range(2), features=64)
    with torch.no_grad(), te.autocast(recipe=make_recipe()):
        expected = model(x)

    te.quantize_weights(model, make_recipe(), activations=True)

    assert (model(x) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_converted_layers_keep_their_codes_by_default(family):
    model = te.convert(tiny_model(family))
    with torch.no_grad(), te.autocast(recipe=recipe.MXFP4BlockScaling()):
        expected = model(TOKENS).logits

    te.quantize_weights(model, "mxfp4", activations="mxfp4")

    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_each_method_lowers_the_error_of_a_layers_output(scheme):
    layer = nn.Linear(128, 64)
    nn.init.normal_(layer.weight)
    mixing = torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None] * torch.randn(128).exp()
    seen, unseen = torch.randn(2, 1024, 128) @ mixing
    methods = [{"search": False}, {}, {"calibration": seen}, {"calibration": list(seen.split(100)), "gptq": True}]

    quantized = [te.quantize_weights(copy.deepcopy(layer), scheme, **method) for method in methods]

    errors = [(each(unseen) - layer(unseen)).norm().item() for each in quantized]
    assert errors[3] < 0.7 * errors[2] < 0.7 * min(errors[:2])


@pytest.mark.parametrize("family", CONFIGS)
def test_gptq_serves_every_kind_of_layer(family):
    expected = tiny_model(family)(TEXT).logits
    plain = te.quantize_weights(tiny_model(family), "mxfp4")

    refined = te.quantize_weights(tiny_model(family).train(), "mxfp4", calibration={"input_ids": TEXT}, gptq=True)

    assert refined.training
    assert not any(module._forward_hooks for module in refined.modules() if te.packed_weights(module))
    assert (refined.eval()(TEXT).logits - expected).norm() < 0.9 * (plain(TEXT).logits - expected).norm()


@pytest.mark.parametrize(("scheme", "span"), [("nvfp4", 2688), ("fp8", 448)])
def test_calibration_fixes_the_scale_of_the_inputs(scheme, span):
    x = torch.randn(9, 64)
    weight = weight_of(te.quantize_weights(mlp(), scheme, activations=True, calibration=x)[0])
    multiplier = 1 / weight.input_scale if weight.input_form == "divisor" else weight.input_scale
    torch.testing.assert_close(multiplier, x.abs().max() / span)
    assert weight_of(te.quantize_weights(mlp(), scheme, activations=True)[0]).input_scale is None


def test_a_layer_that_calibration_misses_is_named_and_keeps_its_inputs():
    model = mlp()
    model[0].spare = nn.Linear(16, 16)
    with pytest.warns(UserWarning, match=r"never reached 0\.spare\."):
        te.quantize_weights(model, "nvfp4", activations=True, calibration=torch.zeros(3, 64), gptq=True)
    assert weight_of(model[0].spare).activations is None
    assert model(torch.randn(2, 64)).isfinite().all()


def test_a_nan_weight_spoils_only_its_own_layer():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("gate_proj", "up_proj")})
    model.up_proj.weight.data[3, 4] = torch.nan
    te.quantize_weights(model, "nvfp4")
    assert model.gate_proj(torch.ones(1, 32)).isfinite().all()
    assert model.up_proj(torch.ones(1, 32))[0, 3].isnan()


def test_pytorchs_encoder_runs_its_packed_layers():
    block, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = block(x)
        assert 0 < (te.quantize_weights(block, "nvfp4")(x) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("adapter_first", [False, True])
def test_adapters_train_on_top(adapter_first):
    peft = pytest.importorskip("peft")
    steps = [lambda m: te.quantize_weights(m, "nvfp4"), lambda m: peft.get_peft_model(m, peft.LoraConfig())]
    model = steps[not adapter_first](steps[adapter_first](tiny_model("llama")))

    model(TOKENS, labels=TOKENS).loss.backward()

    assert len(schemes_of(model)) == 7
    assert [x.grad.any() for name, x in model.named_parameters() if "lora_B" in name] == [True, True]


def test_a_peft_model_still_saves_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    te.quantize_weights(peft.get_peft_model(tiny_model("llama"), peft.LoraConfig()), "nvfp4").save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_a_model_that_an_error_left_half_packed_saves_what_it_holds(tmp_path):
    model = tiny_model("llama")
    model.model.layers[0].post_attention_layernorm.weight.data[0] = torch.nan
    with pytest.raises(nybble.ArgumentError, match=r"gate_proj.*not finite"):
        te.quantize_weights(model, "nvfp4", calibration=TEXT)
    model.save_pretrained(tmp_path)
    assert schemes_of(te.from_pretrained(tmp_path)).keys() == {f"self_attn.{x}_proj" for x in "qkvo"}


def test_a_quantized_model_copies_and_compiles():
    model = te.quantize_weights(tiny_model("llama"), "nvfp4")
    twin = copy.deepcopy(model)
    assert twin.save_pretrained.args[0] is twin
    compiled = torch.compile(twin.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
    assert_same(compiled(torch.ones(2, 64)), model.model.layers[0].mlp(torch.ones(2, 64)))


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("nvfp5", {}, "nvfp5"),
        (4, {}, "scheme is a int"),
        ({"*": "fp8", "*.mpl": "nvfp4"}, {}, r"quantize_weights: scheme has the pattern '\*.mpl', which names no"),
        ({"*.mlp": "fp8"}, {"include": "lm_head"}, "include has lm_head, but no pattern of scheme covers it"),
        (nybble.scheme("nvfp4", hadamard=True), {}, "Hadamard"),
        ("nvfp4", {"activations": 3}, "activations is a int"),
        ("nvfp4", {"gptq": True}, "gptq needs calibration"),
        ("fp8", {"search": True}, "search needs a scheme"),
        ("fp8_row", {"calibration": TEXT}, "calibration has no use"),
        ("nvfp4", {"calibration": "text.txt"}, "calibration is a str"),
        ("nvfp4", {"calibration": TEXT[:0]}, "calibration has shapes"),
        (recipe.NVFP4BlockScaling(), {"search": True}, "need as_trained=False"),
        (recipe.DelayedScaling(), {}, "q_proj: it has no delayed scales"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_changes(scheme, options, message):
    model = tiny_model("mixtral")
    with pytest.raises(nybble.NybbleError, match=message):
        te.quantize_weights(model, scheme, **options)
    assert not schemes_of(model)
