"""Blocks of real models, against Hugging Face's, and the examples that build them."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from plain_attention import assert_close
from plain_block import FFN, HEADS, HIDDEN, randomized
from test_transformer import LLAMA, block

import nybble.pytorch as te

EXAMPLES = Path(__file__).parents[2] / "examples"
GROUPS, EXPERTS = 2, 4

pytestmark = pytest.mark.cpu_only


def one_block_model(family, **options):
    """Its forward pass is that of the block alone, with the mask and the angles that Hugging Face makes."""
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, family + "Config")(
        vocab_size=8,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        rms_norm_eps=1e-5,
        attn_implementation="eager",
        **options,
    )
    model = randomized(getattr(transformers, family + "Model")(config))
    model.norm = torch.nn.Identity()
    return model


def attention_weights(prefix, theirs):
    qkv = {"query": "q", "key": "k", "value": "v"}
    return {f"{prefix}layernorm_qkv.{name}_weight": theirs[f"self_attn.{x}_proj.weight"] for name, x in qkv.items()} | {
        prefix + "layernorm_qkv.layer_norm_weight": theirs["input_layernorm.weight"],
        prefix + "proj.weight": theirs["self_attn.o_proj.weight"],
    }


def llama_weights(theirs):
    return attention_weights("self_attention.", theirs) | {
        "layernorm_mlp.layer_norm_weight": theirs["post_attention_layernorm.weight"],
        "layernorm_mlp.fc1_weight": torch.cat([theirs["mlp.gate_proj.weight"], theirs["mlp.up_proj.weight"]]),
        "layernorm_mlp.fc2_weight": theirs["mlp.down_proj.weight"],
    }


def mixtral_weights(theirs):
    weights = {
        "norm.weight": theirs["post_attention_layernorm.weight"],
        "experts.router.weight": theirs["mlp.gate.weight"],
    }
    for name, stack in (("gate_and_up", "gate_up_proj"), ("down", "down_proj")):
        weights |= {f"experts.{name}.weight{i}": matrix for i, matrix in enumerate(theirs["mlp.experts." + stack])}
    return weights | attention_weights("attention.", theirs)


def assert_same_block(ours, model, renamed, real=None, **options):
    theirs = dict(model.layers[0].named_parameters())
    ours.load_state_dict(renamed(theirs) | dict(ours.named_buffers()))
    x, grad = torch.randn(2, 20, HIDDEN, requires_grad=True), torch.randn(2, 20, HIDDEN)
    counted = 1 if real is None else real[..., None]

    y, expected = ours(x, **options) * counted, model(inputs_embeds=x, attention_mask=real)[0] * counted

    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(out, x, grad, retain_graph=True)[0] for out in (y, expected)))
    torch.autograd.backward([y, expected], [grad, grad])
    for name, wanted in renamed({name: parameter.grad for name, parameter in theirs.items()}).items():
        assert_close(ours.get_parameter(name).grad, wanted, what=name)


def test_a_layer_is_llamas_block():
    ours, angles = block(attn_input_format="bshd", **LLAMA), te.RotaryPositionEmbedding(HIDDEN // HEADS)(20)

    assert_same_block(ours, one_block_model("Llama"), llama_weights, rotary_pos_emb=angles)


def test_a_window_and_padding_on_the_left_are_mistrals():
    ours = block(attn_input_format="bshd", self_attn_mask_type="padding_causal", window_size=(5, 0), **LLAMA)
    real = torch.arange(20) >= torch.tensor([[0], [7]])
    options = {"attention_mask": ~real[:, None, None], "rotary_pos_emb": te.RotaryPositionEmbedding(8)(20)}

    assert_same_block(ours, one_block_model("Mistral", sliding_window=6), llama_weights, real, **options)


def test_the_example_is_mixtrals_block():
    example = runpy.run_path(EXAMPLES / "mixture_of_experts.py")
    ours = example["MixtralBlock"](HIDDEN, FFN, HEADS, GROUPS, EXPERTS, top_k=2)

    assert_same_block(ours.cpu(), one_block_model("Mixtral", num_local_experts=EXPERTS), mixtral_weights)


def test_the_block_example_learns_to_count(capsys):
    runpy.run_path(EXAMPLES / "transformer_block.py", run_name="__main__")

    assert capsys.readouterr().out.endswith("[1, 4, 7, 10, 13, 0, 3, 6, 9, 12]\n")


def test_the_mixture_of_experts_learns(capsys):
    runpy.run_path(EXAMPLES / "mixture_of_experts.py", run_name="__main__")

    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
