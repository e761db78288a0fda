"""Checkpoints of every dialect open with their values, and are saved as they came."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import DIALECTS, TOKENS, Files, error, logits, tiny_model
from safetensors.torch import load_file

import nybble
import nybble.pytorch as te

pytestmark = pytest.mark.cpu_only

SAMPLES = Path(__file__).parents[1] / "samples/checkpoints"
DENSE = [dialect for dialect in DIALECTS if dialect != "gpt-oss"]
CASES = [(family, dialect) for family in ("llama", "mixtral") for dialect in DENSE]
STACKED = [("gpt_oss", dialect) for dialect in DIALECTS if dialect.endswith(("fp4", "fp8", "mixed", "oss", "deepseek"))]
STACKED += [("gpt_oss", "modelopt-fp8-row"), ("llama4", "modelopt-nvfp4"), ("llama4", "modelopt-fp8")]


def stored(folder):
    return {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


def assert_mostly_close(actual, expected):
    """An input that sits on a tie may round either way, which spoils the tokens after it."""
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 1e-5


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (x.dtype, x.shape), name
        assert torch.equal(actual[name].flatten().view(torch.uint8), x.flatten().view(torch.uint8)), name


@pytest.mark.parametrize(("family", "dialect"), [*CASES, *STACKED, ("gpt2", "ct-nvfp4"), ("gpt2", "ct-fp8-row")])
def test_a_checkpoint_opens_packed_with_its_values_and_is_saved_unchanged(tmp_path, family, dialect):
    files = Files(family, dialect)
    source = files.write(tmp_path / "source", shards=3)

    model = te.from_pretrained(source, activations=False)
    model.save_pretrained(tmp_path / "saved", max_shard_size=20_000)

    assert type(model) is type(files.model)
    assert error(logits(model), logits(files.model)) < 1e-5
    assert all(type(x) is torch.Tensor for x in model.state_dict().values())
    held = {x.data_ptr(): x.untyped_storage().nbytes() for x in model.state_dict().values()}
    assert sum(held.values()) < 1.2 * sum(x.nbytes for x in files.tensors.values())
    assert_same_tensors(stored(tmp_path / "saved"), stored(source))
    saved_config = json.loads((tmp_path / "saved/config.json").read_text())
    assert saved_config["quantization_config"] == files.config["quantization_config"]


@pytest.mark.parametrize(("family", "dialect"), CASES)
def test_inputs_are_rounded_as_the_checkpoint_says(tmp_path, family, dialect):
    files = Files(family, dialect, rounds_inputs=True)

    model = te.from_pretrained(files.write(tmp_path / "source"))
    model.save_pretrained(tmp_path / "saved")

    assert_mostly_close(logits(model), logits(files.model))
    assert_same_tensors(stored(tmp_path / "saved"), stored(tmp_path / "source"))


@pytest.mark.parametrize("dialect", ["ct-fp8", "ct-mxfp8", "ct-nvfp4", "modelopt-nvfp4", "deepseek-fp4"])
def test_fnuz_holds_the_same_values(tmp_path, dialect):
    files = Files("mixtral", dialect)
    name = "model.layers.0.self_attn.q_proj"
    if files.tensors.get(f"{name}.weight", TOKENS).dtype == torch.float8_e4m3fn:
        files.tensors[f"{name}.weight"].view(torch.uint8)[0, :3] = torch.tensor([0x80, 0x7F, 0xFF])
    source = files.write(tmp_path / "source")

    plain, amd = te.from_pretrained(source), te.from_pretrained(source, chip="gfx942")
    amd.save_pretrained(tmp_path / "saved")
    reopened = te.from_pretrained(tmp_path / "saved")

    for ocp, fnuz, again in zip(plain.modules(), amd.modules(), reopened.modules(), strict=True):
        for key, weight in te.packed_weights(ocp).items():
            for other in (te.packed_weights(fnuz)[key], te.packed_weights(again)[key]):
                values = other.values.dequantize()
                torch.testing.assert_close(values, weight.values.dequantize(), rtol=0, atol=0, equal_nan=True)
    ocp, fnuz = (te.packed_weights(model.get_submodule(name))["weight"] for model in (plain, amd))
    assert (fnuz.values.scheme, fnuz.activations) == (ocp.values.scheme.on("gfx942"), ocp.activations.on("gfx942"))
    if ocp.input_scale is not None:
        assert fnuz.input_scale == ocp.input_scale * (0.5 if dialect == "ct-nvfp4" else 2)


@pytest.mark.parametrize(("family", "dialect"), [("llama", "ct-nvfp4a16"), ("gpt_oss", "gpt-oss")])
def test_generate_gives_the_tokens_of_the_decoded_model(tmp_path, family, dialect):
    files = Files(family, dialect)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 6, "pad_token_id": 0}')
    model = te.from_pretrained(files.write(tmp_path))

    assert torch.equal(model.generate(TOKENS), files.model.generate(TOKENS, max_new_tokens=6))


def test_a_model_can_be_copied_converted_and_compiled(tmp_path):
    source = Files("mixtral", "modelopt-nvfp4").write(tmp_path / "source")
    model = te.from_pretrained(source, device_map="cpu")

    halved = copy.deepcopy(model).to(torch.bfloat16)
    halved.save_pretrained(tmp_path / "saved")

    assert model.dtype == torch.float32
    assert_same_tensors(te.from_pretrained(tmp_path / "saved").state_dict(), halved.state_dict())
    assert_same_tensors(te.from_pretrained(source, dtype=torch.bfloat16).state_dict(), halved.state_dict())
    assert error(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model)) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_an_unquantized_checkpoint_loads_as_it_is(tmp_path, family):
    original = tiny_model(family)
    original.save_pretrained(tmp_path)

    model = te.from_pretrained(tmp_path)

    assert_same_tensors(model.state_dict(), original.state_dict())
    assert torch.equal(logits(model), logits(original))
    assert not getattr(model, "is_quantized", False)


def test_a_side_file_is_read_and_saved_and_any_file_may_have_a_mark_and_crlf(tmp_path):
    files = Files("llama", "modelopt-nvfp4")
    del files.config["quantization_config"]
    files.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    side = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}
    source = files.write(tmp_path / "source", shards=2)
    (source / "hf_quant_config.json").write_text(json.dumps(side))
    (source / "generation_config.json").write_text('{"max_new_tokens": 3}')
    for file in source.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")

    model = te.from_pretrained(source, activations=False)
    model.save_pretrained(tmp_path / "saved")

    assert error(logits(model), logits(files.model)) < 1e-5
    assert model.generation_config.max_new_tokens == 3
    assert json.loads((tmp_path / "saved/hf_quant_config.json").read_text()) == side
    assert_same_tensors(stored(tmp_path / "saved"), stored(source))


def test_a_packed_head_is_untied(tmp_path):
    files = Files("llama", "ct-nvfp4a16")
    files.config["tie_word_embeddings"], files.config["quantization_config"]["ignore"] = True, []
    files.add_matrix("lm_head", files.tensors.pop("lm_head.weight"))

    model = te.from_pretrained(files.write(tmp_path))
    model.tie_weights()

    assert error(logits(model), logits(files.model)) < 1e-5


def test_another_head_can_be_asked_for(tmp_path):
    source = Files("llama", "ct-mxfp4").write(tmp_path)

    model = te.from_pretrained(source, model_class=transformers.AutoModelForSequenceClassification, num_labels=3)

    assert logits(model).shape == (2, 3)
    assert te.packed_weights(model.model.layers[0].mlp.up_proj)


def test_a_draft_head_that_the_class_ignores_is_left(tmp_path, monkeypatch):
    files = Files("llama", "deepseek")
    files.add_matrix("model.layers.61.mlp.up_proj", torch.ones(96, 64))
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.61.*"])

    model = te.from_pretrained(files.write(tmp_path), activations=False)

    assert error(logits(model), logits(files.model)) < 1e-5
    with pytest.raises(nybble.CheckpointError, match=r"layers\.61.* would be lost"):
        model.save_pretrained(tmp_path)


def test_arguments_are_honoured_or_refused(tmp_path):
    source = Files("llama", "ct-fp8").write(tmp_path)
    assert te.from_pretrained(source, attn_implementation="eager").config._attn_implementation == "eager"
    for name, value in {"gguf_file": "a", "chip": "tpu", "activations": "no", "model_class": int, "dtpye": 1}.items():
        with pytest.raises(nybble.NybbleError, match=name):
            te.from_pretrained(source, **{name: value})


def test_importing_the_layers_does_not_import_transformers():
    program = "import sys, nybble.pytorch; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("folder", sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def test_files_of_the_real_writers_give_the_logits_that_they_simulate(tmp_path, folder):
    expected = load_file(folder / "expected.safetensors")

    model = te.from_pretrained(folder)
    model.save_pretrained(tmp_path)

    assert_mostly_close(model(expected["tokens"]).logits, expected["logits"])
    assert_same_tensors(stored(tmp_path), stored(folder))


@pytest.mark.parametrize("dialect", ["ct-fp8", "ct-fp8-row", "ct-mxfp4", "ct-nvfp4a16", "ct-mixed"])
def test_compressed_tensors_reads_what_is_saved(tmp_path, dialect):
    pytest.importorskip("compressed_tensors")
    model = te.from_pretrained(Files("llama", dialect).write(tmp_path / "source"), dtype=torch.bfloat16)

    model.save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    logits(theirs)  # which decodes its weights

    for name, module in model.named_modules():
        for weight in te.packed_weights(module).values():
            decoded = theirs.get_submodule(name).weight.float()
            torch.testing.assert_close(decoded, weight.values.dequantize(), rtol=2**-6, atol=0)


@pytest.mark.parametrize(("family", "dialect"), [("gpt_oss", "gpt-oss"), ("llama", "deepseek-32")])
def test_transformers_reads_what_is_saved(tmp_path, family, dialect):
    files = Files(family, dialect)
    te.from_pretrained(files.write(tmp_path / "source")).save_pretrained(tmp_path / "saved")

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.bfloat16)

    for name, x in files.model.state_dict().items():
        torch.testing.assert_close(theirs.state_dict()[name].float(), x, rtol=2**-7, atol=0)


def test_a_pattern_for_the_router_does_not_catch_experts_by_the_models_names(tmp_path):
    files = Files("mixtral", "ct-nvfp4a16")
    files.config["quantization_config"]["ignore"] = ["lm_head", "re:.*gate"]

    assert error(logits(te.from_pretrained(files.write(tmp_path))), logits(files.model)) < 1e-5


def test_packed_layers_can_be_offloaded(tmp_path):
    files = Files("mixtral", "ct-nvfp4a16")
    placement = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path / "offloaded"}

    model = te.from_pretrained(files.write(tmp_path / "source"), offload_buffers=True, **placement)

    assert all(x.is_meta for x in model.model.layers.buffers())
    assert error(logits(model), logits(files.model)) < 1e-5


def test_a_scheme_for_activations_rounds_every_input_and_changes_no_file(tmp_path):
    te.quantize_weights(tiny_model("llama"), "mxfp4").save_pretrained(tmp_path / "in")
    expected = te.quantize_weights(tiny_model("llama"), "mxfp4", activations="mxint8")

    model = te.from_pretrained(tmp_path / "in", activations="MXINT8")
    model.save_pretrained(tmp_path / "out")

    assert torch.equal(logits(model), logits(expected))
    assert not torch.equal(logits(model), logits(te.from_pretrained(tmp_path / "out")))
    assert_same_tensors(stored(tmp_path / "out"), stored(tmp_path / "in"))


def test_a_scheme_for_activations_needs_packed_layers(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)

    with pytest.raises(nybble.ArgumentError, match="activations is mxint8, but only packed layers"):
        te.from_pretrained(tmp_path, activations="mxint8")


def test_a_model_saves_a_layer_that_was_packed_by_hand(tmp_path):
    """In a new process, where nothing else has told transformers of packed layers."""
    program = """
import sys, torch, transformers, nybble, nybble.pytorch as te
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
layer = model.model.layers[0].mlp.down_proj
te.pack(layer, weight=nybble.quantize(layer.weight.detach(), "mxfp4"))
model.save_pretrained(sys.argv[2])
"""
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "in")

    subprocess.run([sys.executable, "-c", program, tmp_path / "in", tmp_path / "out"], check=True)

    opened = te.packed_weights(te.from_pretrained(tmp_path / "out").model.layers[0].mlp.down_proj)["weight"]
    expected = nybble.quantize(model.model.layers[0].mlp.down_proj.weight.detach(), "mxfp4")
    assert torch.equal(opened.values.dequantize(), expected.dequantize())
