"""Files that nybble writes. Tests that need the compressed-tensors package are skipped without it."""

import errno
import json
import warnings

import pytest
import torch
import transformers
from checkpoints import CONFIGS, E2M1, TOKENS, error, logits, tiny_model
from safetensors.torch import load_file, save_file
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.checkpoint import CheckpointError, writer
from nybble.checkpoint.source import Source
from nybble.checkpoint.streaming import quantize_checkpoint
from nybble.pytorch.ptq.choice import Request

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*(only nybble reads|transformers (mis)?reads)")]
TEXT = torch.randint(64, (16, 24), generator=torch.Generator().manual_seed(0), device="cpu")
SCHEMES = ["nvfp4", "nvfp4_2d", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_block2d"]
EXPERTS = "model.layers.0.block_sparse_moe.experts"


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def convert(source, target, scheme, calibration=None, overwrite=False, shard_bytes=2**30, **options):
    opened = Source(source, runnable=calibration is not None)
    request = Request(scheme, **options)
    return quantize_checkpoint(
        opened, target, request, calibration=calibration, overwrite=overwrite, shard_bytes=shard_bytes
    )


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def assert_same_files(folder, other):
    actual, expected = tensors_in(folder), tensors_in(other)
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert_same(x.float(), expected[name].float(), name)


def assert_same_logits(model, other):
    torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, atol=2e-5, rtol=0)


def decoded_nvfp4(tensors, stem):
    """From the format's definition alone."""
    packed = tensors[f"{stem}.weight_packed"].long()
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1)
    scales = tensors[f"{stem}.weight_scale"].float() / tensors[f"{stem}.weight_global_scale"]
    return E2M1[codes % 8] * (1 - 2 * (codes // 8)) * scales.repeat_interleave(16, 1)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", CONFIGS)
def test_streaming_writes_what_saving_does_and_it_opens_again(family, scheme, tmp_path):
    source = saved(tiny_model(family), tmp_path / "in")
    model = te.quantize_weights(tiny_model(family), scheme)

    convert(source, tmp_path / "out", scheme, shard_bytes=8000)

    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    assert_same_files(tmp_path / "out", saved(model, tmp_path / "saved"))
    assert_same_logits(te.from_pretrained(tmp_path / "out"), model)
    assert_same_logits(te.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8"])
@pytest.mark.parametrize("family", CONFIGS)
def test_calibration_block_by_block_gives_what_it_does_in_memory(family, scheme, tmp_path):
    options = {"activations": True, "calibration": TEXT, "gptq": True}
    model = te.quantize_weights(tiny_model(family), scheme, **options)

    convert(saved(tiny_model(family), tmp_path / "in"), tmp_path / "out", scheme, **options)

    assert_same_files(tmp_path / "out", saved(model, tmp_path / "saved"))
    assert_same_logits(te.from_pretrained(tmp_path / "out"), model)


def test_calibration_holds_one_block_at_a_time(tmp_path):
    config = CONFIGS["mixtral"]()
    config.num_hidden_layers = 3
    source = Source(saved(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "in"), runnable=True)
    held = []

    def count(*_):
        held.append(sum(any(not x.is_meta for x in block.state_dict().values()) for block in source.model.model.layers))

    quantize_checkpoint(source, tmp_path / "out", Request("nvfp4", gptq=True), calibration=TEXT, progress=count)

    assert max(held) == 1


def test_an_expert_that_calibration_misses_is_named_and_gets_a_valid_scale(tmp_path):
    model = tiny_model("mixtral")
    with torch.no_grad():  # every token is large in one feature, which expert 2 shuns
        model.model.embed_tokens.weight[:, 0] = 0.3
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.gate.weight[:, 0] = torch.tensor([0, 0, -50, 0])

    with pytest.warns(UserWarning, match=r"never reached model\.layers\.0\.mlp\.experts\.2\. "):
        convert(saved(model, tmp_path / "in"), tmp_path / "out", "nvfp4", TEXT, activations=True, gptq=True)

    tensors = tensors_in(tmp_path / "out")
    for projection in ("w1", "w2", "w3"):
        scales = [tensors[f"{EXPERTS}.{expert}.{projection}.input_global_scale"].item() for expert in range(4)]
        assert 0 < scales[2] == min(scales[:2] + scales[3:]) < torch.inf
    original, stem = model.model.layers[0].mlp.experts.down_proj[2], f"{EXPERTS}.2.w2"
    assert (decoded_nvfp4(tensors, stem) - original).norm() < 0.1 * original.norm()
    assert tensors[f"{EXPERTS}.1.w1.weight_global_scale"] == tensors[f"{EXPERTS}.1.w3.weight_global_scale"]


def test_a_decoder_from_the_definition_recovers_the_values(tmp_path):
    model = tiny_model("llama")
    mlp, stem = model.model.layers[0].mlp, "model.layers.0.mlp."
    mlp.down_proj.weight.data[0, :32] = torch.tensor([6.0, 0.5] * 16)
    te.quantize_weights(model, {"*": "nvfp4", "*.down_proj": "mxfp4"})

    tensors = tensors_in(saved(model, tmp_path))

    assert tensors[stem + "down_proj.weight_scale"][0, 0] == 127
    assert tensors[stem + "down_proj.weight_packed"][0, 0] == 0x17
    expected = te.packed_weights(mlp.up_proj)["weight"].values.dequantize()
    torch.testing.assert_close(decoded_nvfp4(tensors, stem + "up_proj"), expected, atol=0, rtol=3e-7)


def test_an_export_that_must_requantize_says_so(tmp_path):
    model = te.quantize_weights(te.convert(tiny_model("llama")), recipe.NVFP4BlockScaling())

    with pytest.warns(UserWarning, match="requantized, because vLLM needs one global scale"):
        model.save_pretrained(tmp_path / "shared")
    with pytest.warns(UserWarning, match="keep their own global scales"):
        model.save_pretrained(tmp_path / "own", share_scales=False)
    with pytest.warns(UserWarning, match="keep their own global scales"):
        convert(saved(tiny_model("llama"), tmp_path / "in"), tmp_path / "streamed", "nvfp4_2d", as_trained=True)

    assert_same_logits(te.from_pretrained(tmp_path / "own"), model)
    assert_same_files(tmp_path / "streamed", tmp_path / "own")
    shared, own = tensors_in(tmp_path / "shared"), tensors_in(tmp_path / "own")
    stems = [f"model.layers.0.self_attn.{x}_proj" for x in "qkv"]
    assert len({shared[f"{stem}.weight_global_scale"].item() for stem in stems}) == 1
    for stem in stems:
        assert (decoded_nvfp4(shared, stem) - decoded_nvfp4(own, stem)).norm() < 0.05 * decoded_nvfp4(own, stem).norm()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_trained_experts_keep_their_codes_unless_blocks_span_the_halves(family, tmp_path):
    model = te.quantize_weights(tiny_model(family), {"*.experts": recipe.NVFP4BlockScaling()})
    assert_same_logits(te.from_pretrained(saved(model, tmp_path / "exact")), model)
    model = te.quantize_weights(tiny_model(family), {"*.experts": recipe.Float8BlockScaling()})
    with pytest.warns(UserWarning, match="requantized, because blocks spanned"):
        assert_same_logits(te.from_pretrained(saved(model, tmp_path / "again")), model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_packed_head_leaves_the_embedding_that_it_was_tied_to(family, tmp_path):
    config = CONFIGS[family]()
    config.tie_word_embeddings = True
    model, table = transformers.AutoModelForCausalLM.from_config(config).eval(), {"*": "mxfp4", "lm_head": "fp8_row"}

    convert(saved(model, tmp_path / "in"), tmp_path / "out", table)

    te.quantize_weights(model, table)
    assert_same_files(tmp_path / "out", saved(model, tmp_path / "saved"))
    assert_same_logits(te.from_pretrained(tmp_path / "out"), model)


def test_what_vllm_cannot_run_is_left_or_warned_of(tmp_path):
    config = CONFIGS["llama"]()
    config.intermediate_size = 40
    source = saved(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "in")

    with pytest.warns(UserWarning, match="k_proj and 2 more: vLLM fuses|q_proj and 2 more: vLLM fuses"):
        summary = convert(source, tmp_path / "out", {"*": "nvfp4", "*.v_proj": "fp8"})

    assert summary.left["model.layers.0.mlp.down_proj.weight"] == "its 40 inputs are not whole blocks of 16"
    ignored = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.mlp.down_proj"} <= set(ignored)


@pytest.mark.parametrize(("family", "message"), [("mixtral", "misreads experts"), ("gpt_oss", "reads no quantized")])
def test_experts_that_transformers_gets_wrong_are_warned_of(family, message, tmp_path):
    with pytest.warns(UserWarning, match=f"mlp.experts: transformers {message}"):
        te.quantize_weights(tiny_model(family), "nvfp4").save_pretrained(tmp_path)


def damaged(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors, next(name for name in sorted(tensors) if name.endswith(("up_proj.weight", "1.w3.weight"))))
        save_file(tensors, folder / "model.safetensors")

    return damage


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (damaged(lambda tensors, name: tensors.pop(name)), r"up_proj\S* is missing"),
        (damaged(lambda tensors, name: tensors.update({name: tensors[name][1:]})), r"\.weight has shape \[95, 64\]"),
        (damaged(lambda tensors, name: tensors[name][0].fill_(torch.nan)), r"(up_proj|1\.w1)\.weight_scale holds"),
        (damaged(lambda tensors, name: tensors.update({name: tensors[name].double()})), r"\.weight is torch.float64"),
    ],
)
def test_a_damaged_input_is_refused_by_name_and_nothing_is_written(family, damage, message, tmp_path):
    damage(saved(tiny_model(family), tmp_path / "in"))
    with pytest.raises(nybble.NybbleError, match=message):
        convert(tmp_path / "in", tmp_path / "out", "nvfp4")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_write_that_fails_leaves_what_was_there(failure, tmp_path, monkeypatch):
    source = saved(tiny_model("llama"), tmp_path / "in")
    convert(source, tmp_path / "old", "fp8")
    before, write = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}, writer.write_tensors

    def failing(path, tensors):
        write(path, tensors)
        if path.name.startswith("1"):
            raise failure

    monkeypatch.setattr(writer, "write_tensors", failing)
    for target in ("new", "old"):
        with pytest.raises(type(failure)):
            convert(source, tmp_path / target, "nvfp4", overwrite=True, shard_bytes=4000)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "old"]
    assert {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before


def test_nothing_is_overwritten_unasked_and_the_input_never(tmp_path):
    source = saved(tiny_model("llama"), tmp_path / "in")
    (tmp_path / "alias").symlink_to(source)
    (tmp_path / "links").mkdir()
    for path in source.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    convert(source, tmp_path / "out", "fp8")

    for origin, target in ((source, source), (source, tmp_path / "alias"), (tmp_path / "links", source)):
        with pytest.raises(CheckpointError, match="holds the input"):
            convert(origin, target, "nvfp4", overwrite=True)
    with pytest.raises(CheckpointError, match="exists and is not empty"):
        convert(source, tmp_path / "out", "nvfp4")
    with pytest.raises(CheckpointError, match="quantized already"):
        convert(tmp_path / "out", tmp_path / "again", "nvfp4")
    convert(source, tmp_path / "out", "nvfp4", overwrite=True)
    assert "model.layers.0.mlp.up_proj.weight_packed" in tensors_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("mxfp6", {}, "has no format"),
        ("mxint8", {}, "has no format for .*int8"),
        ("nvfp4", {"activations": True}, "need calibration"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(scheme, options, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        convert(saved(tiny_model("llama"), tmp_path / "in"), tmp_path / "out", scheme, **options)
    with pytest.raises(CheckpointError, match=message):
        te.quantize_weights(tiny_model("llama"), scheme, **options).save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def wide_model(family):
    """The package's reader needs whole blocks of 128."""
    config = CONFIGS[family]()
    config.hidden_size = config.intermediate_size = config.head_dim = 256
    config.initializer_range = 0.03
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_the_compressed_tensors_package_decodes_each_matrix_to_our_values(family, scheme, tmp_path):
    package = pytest.importorskip("compressed_tensors", minversion="0.15")
    model = wide_model(family)
    convert(saved(model, tmp_path / "in"), tmp_path / "out", {"*.mlp": scheme})
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    group = package.quantization.QuantizationConfig.model_validate(config).config_groups["group_0"]
    reader = package.compressors.BaseCompressor.get_value_from_registry(config["format"])
    tensors, mlp = tensors_in(tmp_path / "out"), te.from_pretrained(tmp_path / "out").model.layers[0].mlp
    stem = {"llama": "model.layers.0.mlp.down_proj.", "mixtral": f"{EXPERTS}.3.w2."}
    stem = stem.get(family, "model.layers.0.mlp.experts.3.down_proj.")

    theirs = reader.decompress({k.removeprefix(stem): x for k, x in tensors.items() if k.startswith(stem)}, group)

    weight = (
        te.packed_weights(mlp.down_proj)["weight"] if family == "llama" else te.packed_weights(mlp.experts)["down_proj"]
    )
    ours = weight.values.dequantize(theirs["weight"].dtype)
    assert torch.equal(theirs["weight"], ours if family == "llama" else ours[3])


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", scheme) for scheme in (*SCHEMES, {"*": "nvfp4", "*.self_attn": "fp8_row"})),
        *(("mixtral", scheme) for scheme in ("mxfp4", "fp8", "fp8_row", {"*": "mxfp4", "*.self_attn": "nvfp4"})),
    ],
    ids=str,
)
def test_transformers_loads_our_values(family, scheme, activations, tmp_path):
    pytest.importorskip("compressed_tensors", minversion="0.15")
    calibration = TEXT if activations and ("nvfp4" in str(scheme) or scheme == "fp8") else None
    convert(saved(wide_model(family), tmp_path / "in"), tmp_path / "out", scheme, calibration, activations=activations)
    ours = te.from_pretrained(tmp_path / "out")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
        logits = theirs(TOKENS).logits.float()

    assert not report["missing_keys"]
    for name, layer in ours.named_modules():
        weights = {key: w.values.dequantize(torch.bfloat16) for key, w in te.packed_weights(layer).items()}
        if "gate_proj" in weights:
            weights["gate_up_proj"] = torch.cat([weights.pop("gate_proj"), weights.pop("up_proj")], dim=1)
        for key, values in weights.items():
            assert torch.equal(theirs.get_parameter(f"{name}.{key}"), values), name
    assert (ours(TOKENS).logits - logits).norm() < (0.3 if activations else 0.1) * logits.norm()


@pytest.mark.filterwarnings("error:.*transformers (mis)?reads")
def test_transformers_loads_llama_4s_experts(tmp_path):
    pytest.importorskip("compressed_tensors", minversion="0.15")
    ours = te.quantize_weights(tiny_model("llama4").bfloat16(), "nvfp4")
    logits = transformers.AutoModelForCausalLM.from_pretrained(saved(ours, tmp_path))(TOKENS).logits
    assert (ours(TOKENS).logits - logits).norm() < 0.03 * logits.norm()


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp"])
def test_a_model_saves_a_part_that_was_quantized_on_its_own(part, tmp_path):
    model = tiny_model("llama")
    te.quantize_weights(model.get_submodule(part), "nvfp4")

    opened = te.from_pretrained(saved(model, tmp_path / "whole"))

    assert_same_logits(opened, model)
    body = te.from_pretrained(saved(opened.model, tmp_path / "body"))
    torch.testing.assert_close(body(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)


def test_a_head_keeps_its_values_when_the_embedding_is_packed_behind_its_back(tmp_path):
    model = tiny_model("gpt2")
    te.quantize_weights(model.transformer, "fp8_row", include="wte")

    assert_same_logits(te.from_pretrained(saved(model, tmp_path)), model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_two_schemes_are_told_apart_by_the_names_that_vllm_asks_for(family, tmp_path):
    model = te.quantize_weights(tiny_model(family), {"*": "mxfp4", "*.self_attn": "fp8_row"})

    config = json.loads((saved(model, tmp_path) / "config.json").read_text())["quantization_config"]

    bits = {
        name: group["weights"]["num_bits"] for group in config["config_groups"].values() for name in group["targets"]
    }
    assert "Linear" not in bits
    assert bits["model.layers.0.self_attn.q_proj"] == 8
    assert bits["model.layers.0.mlp.gate_proj" if family == "llama" else f"{EXPERTS}.0.gate_proj"] == 4
    pytest.importorskip("compressed_tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert error(logits(theirs).float(), logits(model)) < 0.05


def test_packed_layers_are_not_passed_over_in_silence(tmp_path):
    model = te.from_pretrained(saved(te.quantize_weights(tiny_model("mixtral"), "fp8"), tmp_path))

    for options in ({"scheme": "mxfp4"}, {"scheme": "fp8", "activations": True}):
        with pytest.raises(nybble.ArgumentError, match="q_proj is packed already"):
            te.quantize_weights(model, **options)
    assert te.packed_weights(te.quantize_weights(model, "fp8", include="lm_head").lm_head)
