"""What is damaged, incomplete or beyond nybble is refused by name."""

import json
import math
import re

import pytest
import torch
from checkpoints import E4M3, Files, error, logits

import nybble.pytorch as te
from nybble.checkpoint import CheckpointError

pytestmark = pytest.mark.cpu_only

Q = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.2.w3"
STACK = "model.layers.0.mlp.experts.down_proj"
INDEX = "model.safetensors.index.json"
SCALES = [
    ("llama", "ct-fp8-row", f"{Q}.weight_scale"),
    ("llama", "ct-fp8", f"{Q}.input_scale"),
    ("llama", "deepseek", f"{Q}.weight_scale_inv"),
    ("llama", "modelopt-nvfp4", f"{Q}.weight_scale_2"),
    ("mixtral", "ct-nvfp4", f"{EXPERT}.weight_scale"),
    ("mixtral", "ct-nvfp4", f"{EXPERT}.weight_global_scale"),
    ("mixtral", "ct-nvfp4", f"{EXPERT}.input_global_scale"),
    ("gpt_oss", "modelopt-nvfp4", f"{STACK}_weight_scale_2"),
]


def assert_refused(folder, *words):
    with pytest.raises(CheckpointError) as raised:
        te.from_pretrained(folder)
    assert isinstance(raised.value, ValueError)
    assert all(word in str(raised.value) for word in words), raised.value


@pytest.mark.parametrize("value", [None, 0, math.nan, -1])
@pytest.mark.parametrize(("family", "dialect", "name"), SCALES)
def test_p16_a_scale_that_is_missing_zero_or_nan(tmp_path, family, dialect, name, value):
    files = Files(family, dialect)
    scale = files.tensors.pop(name)
    if value is not None:
        spoilt = scale.float().flatten()
        spoilt[slice(None) if scale.dtype == E4M3 and value == 0 else -1] = value  # one block may be all zeros
        files.tensors[name] = spoilt.view(scale.shape).to(scale.dtype)

    assert_refused(files.write(tmp_path), name)


def test_a_nan_among_e8m0_scales(tmp_path):
    files = Files("gpt_oss", "gpt-oss")
    files.tensors[f"{STACK}_scales"][3, 5, 1] = 255

    assert_refused(files.write(tmp_path), f"{STACK}_scales", "NaN")


def test_an_expert_that_calibration_missed_runs_with_weights_only(tmp_path):
    files = Files("mixtral", "modelopt-nvfp4")
    del files.tensors[f"{EXPERT}.input_scale"]

    assert_refused(files.write(tmp_path), f"{EXPERT}.input_scale", "activations=False")
    assert error(logits(te.from_pretrained(tmp_path, activations=False)), logits(files.model)) < 1e-5


@pytest.mark.parametrize("name", [f"{Q}.weight_packed", f"{EXPERT}.weight_packed", f"{Q}.bias", "model.norm.weight"])
def test_a_missing_tensor(tmp_path, name):
    files = Files("llama" if "bias" in name else "mixtral", "ct-mxfp4")
    del files.tensors[name]

    assert_refused(files.write(tmp_path), name.removesuffix("_packed"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (f"{Q}.weight_packed", lambda x: x.T),
        (f"{Q}.weight_packed", lambda x: x.int()),
        (f"{Q}.weight_scale", lambda x: x.T),
        (f"{Q}.weight_scale", lambda x: x.float()),
        (f"{EXPERT}.weight_global_scale", lambda x: x.repeat(2)),
        ("model.norm.weight", lambda x: x[1:]),
    ],
)
def test_a_wrong_shape_or_type(tmp_path, name, change):
    files = Files("mixtral", "ct-nvfp4")
    files.tensors[name] = change(files.tensors[name])

    assert_refused(files.write(tmp_path), name, "expected")


@pytest.mark.parametrize(
    "name",
    [
        *(f"{Q}.{suffix}" for suffix in ("weight_g_idx", "weight_zero_point", "pre_quant_scale", "svdquant_lora_a")),
        *(f"{Q}.{suffix}" for suffix in ("input_rotation", "input_scale", "weight_scale_2", "something_new")),
        "lm_head.weight_scale",
        "model.layers.7.mlp.up_proj.weight_packed",
    ],
)
def test_a_tensor_that_would_be_skipped(tmp_path, name):
    files = Files("llama", "quark-mxfp4")
    files.tensors[name] = torch.ones(64)

    assert_refused(files.write(tmp_path), name)


@pytest.mark.parametrize(
    ("dialect", "path", "value", "word"),
    [
        ("ct-nvfp4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "transform_config"),
        ("ct-nvfp4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config"),
        ("ct-nvfp4", "format", "pack-quantized", "pack-quantized"),
        ("ct-nvfp4", "ignore", ["re:.*proj"], "is not"),
        ("ct-nvfp4", "config_groups", 3, "malformed"),
        ("ct-nvfp4", "ignore", ["re:a{99999999999}"], "malformed"),
        ("ct-fp8", "config_groups/group_0/weights/type", "int", "int"),
        ("ct-fp8", "config_groups/group_0/weights/symmetric", False, "symmetric"),
        ("ct-fp8", "config_groups/group_0/output_activations", {"num_bits": 8}, "output_activations"),
        ("ct-fp8", "config_groups/group_0/input_activations/strategy", "token", "static"),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ", "NVFP4_AWQ"),
        ("modelopt-nvfp4", "quant_algo", "FP8", "float8_e4m3fn"),
        ("deepseek", "weight_block_size", [32, 32], "shape"),
        ("deepseek", "weight_block_size", [48, 48], "block"),
        ("quark-mxfp4", "global_quant_config/weight/dtype", "mx", "mx"),
        ("quark-mxfp4", "global_quant_config/weight/group_size", 16, "group_size"),
        ("quark-fp8-row", "global_quant_config/weight/ch_axis", 1, "ch_axis"),
        ("deepseek", "activation_scheme", "sometimes", "activation_scheme"),
    ],
)
def test_a_config_that_nybble_lacks_or_that_the_tensors_belie(tmp_path, dialect, path, value, word):
    files = Files("llama", dialect)
    holder, (*parents, key) = files.config["quantization_config"], path.split("/")
    for parent in parents:
        holder = holder[parent]
    holder[key] = value

    assert_refused(files.write(tmp_path), "model.layers.0.", word)


def test_targets_rank_as_in_compressed_tensors(tmp_path):
    files = Files("llama", "ct-mxfp4")
    groups = files.config["quantization_config"]["config_groups"]
    right = groups.pop("group_0") | {"targets": ["re:.*_proj"]}
    groups |= {"overridden": {"targets": ["re:.*_proj"]}, "later": {"targets": ["re:model.*"]}, "right": right}

    assert error(logits(te.from_pretrained(files.write(tmp_path), activations=False)), logits(files.model)) < 1e-5


def test_codes_without_a_known_config(tmp_path):
    files = Files("llama", "ct-fp8")
    files.config["quantization_config"] = {"quant_method": "awq"}
    assert_refused(files.write(tmp_path), "awq", "compressed-tensors")
    del files.config["quantization_config"]
    assert_refused(files.write(tmp_path), "_proj.weight is quantized", "no quantization_config")


def test_a_packed_embedding_that_the_config_does_not_target(tmp_path):
    files = Files("llama", "ct-fp8")
    files.add_matrix("model.embed_tokens", files.tensors["model.embed_tokens.weight"])

    assert_refused(files.write(tmp_path), "model.embed_tokens.weight", "the config says")


@pytest.mark.parametrize("damage", [None, 0, 5, 100, -1])
def test_a_shard_that_is_missing_or_truncated(tmp_path, damage):
    shards = json.loads((Files("llama", "ct-mxfp4").write(tmp_path, shards=2) / INDEX).read_text())["weight_map"]
    file = tmp_path / shards[f"{Q}.weight_scale"]
    file.unlink() if damage is None else file.write_bytes(file.read_bytes()[:damage])

    with pytest.raises(CheckpointError, match=re.escape(file.name)) as raised:
        te.from_pretrained(tmp_path)
    assert any(name in str(raised.value) for name, shard in shards.items() if shard == file.name)


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    outside = Files("llama", "ct-mxfp4").write(tmp_path / "outside") / "model.safetensors"
    folder = Files("llama", "ct-mxfp4").write(tmp_path / "model", shards=2)
    names = json.loads((folder / INDEX).read_text())["weight_map"]

    for shard in (str(outside), "../outside/model.safetensors", "..\\outside\\model.safetensors", ["a"]):
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
        assert_refused(folder, next(iter(names)), "inside")


def test_pickles_are_not_read(tmp_path):
    files = Files("llama", "ct-mxfp4")
    (files.write(tmp_path) / "model.safetensors").unlink()
    torch.save(files.tensors, tmp_path / "pytorch_model.bin")

    assert_refused(tmp_path, "Pickled")


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    files, mark = Files("llama", "ct-nvfp4a16"), tmp_path / "ran"
    files.config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    folder = files.write(tmp_path / "model")
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )

    assert_refused(folder, "trust_remote_code")
    assert not mark.exists()
    model = te.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "Model"
    assert error(logits(model), logits(files.model)) < 1e-5


def test_what_is_no_model(tmp_path):
    assert_refused(tmp_path / "absent", "absent", "not a folder")
    assert_refused(tmp_path, "config.json", "missing")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "PeftModel")
    (tmp_path / "config.json").write_text("{")
    assert_refused(tmp_path, "config.json", "JSON")
