"""`nybble quantize`, `inspect` and `eval`."""

import json
import math
import signal
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from checkpoints import Files, tiny_model
from typer.testing import CliRunner

import nybble.pytorch as te
from nybble.checkpoint import text, writer
from nybble.cli import app

pytestmark = pytest.mark.cpu_only
PROSE = "\n".join(text.reference_manual()[:6000].splitlines())


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def letters():
    vocabulary = {
        token: i for i, token in enumerate(["<unk>", "<s>", "\r", "\ufeff", *" \n.,abcdefghijklmnopqrstuvwxyz"])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(PROSE, encoding="utf-8")
    tiny_model("llama").save_pretrained("llama")
    letters().save_pretrained("llama")


def test_quantize_takes_patterns_and_calibration_and_keeps_the_tokenizer():
    schemes = ["-s", "nvfp4", "-s", "*.self_attn=fp8", "-s", "*.o_proj=none", "-s", "*.self_attn.o_proj=none"]
    calibration = ["--activations", "--gptq", "--calibration", "text.txt", "--samples", 4, "--length", 32]

    result = run("quantize", "llama", "out", *schemes, *calibration)

    assert "Calibrating on 4 windows of 32 tokens" in result.stdout
    assert "3 layers to fp8, 3 layers to nvfp4" in result.stdout
    assert "Left lm_head.weight: the output head" in result.stdout
    assert "100%" in result.stderr
    assert transformers.AutoTokenizer.from_pretrained("out")("ab") == letters()("ab")
    rows = {row["name"].split(".")[-1]: row for row in json.loads(run("inspect", "out", "--json").stdout)["modules"]}
    found = [(rows[name]["scheme"], rows[name]["activations"]) for name in ("q_proj", "o_proj", "up_proj")]
    assert found == [("fp8", "fp8 static"), ("float32", None), ("nvfp4", "nvfp4 static")]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "gpt2"])
def test_inspect_gives_sizes_and_errors(family, tmp_path):
    original = tiny_model(family)
    original.save_pretrained("in")
    run("quantize", "in", "out", "--scheme", "mxfp4")

    report = json.loads(run("inspect", "out", "--original", "in", "--json").stdout)

    packed = [row for row in report["modules"] if row["scheme"] == "mxfp4"]
    assert len(packed) == (4 if family == "gpt2" else 7)
    assert all(row["bits"] == 4.25 and 0.1 < row["error"] < 0.13 for row in packed)
    assert all(row["error"] == 0 for row in report["modules"] if row not in packed)
    assert 0 < (tmp_path / "out" / "model.safetensors").stat().st_size - report["bytes"] < 8000
    exact = original.get_submodule(packed[0]["name"]).weight
    values = te.packed_weights(te.from_pretrained("out").get_submodule(packed[0]["name"]))["weight"].values.dequantize()
    error = (values - (exact.T if family == "gpt2" else exact)).norm() / exact.norm()
    assert packed[0]["error"] == pytest.approx(error.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "dialect", "scheme"),
    [("gpt_oss", "gpt-oss", "mxfp4"), ("llama4", "fp8-static", "fp8"), ("mixtral", "deepseek", "e4m3/64x64")],
)
def test_inspect_reads_other_dialects(family, dialect, scheme, tmp_path):
    files = Files(family, dialect)
    files.model.save_pretrained("values")

    report = json.loads(run("inspect", files.write(tmp_path / "in"), "--original", "values", "--json").stdout)

    assert {row["scheme"] for row in report["modules"]} == {scheme, "float32"}
    assert max(row["error"] or 0 for row in report["modules"]) < 1e-6


def test_inspect_prints_a_table_and_draws_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    run("quantize", "llama", "out", "--scheme", "nvfp4")
    table = run("inspect", "out", "--original", "llama", "--plot", "plot.png").stdout
    assert "model.layers.0.mlp.down_proj" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Not quantized" in run("inspect", "llama").stdout


def test_eval_gives_the_loss_of_transformers_and_pytorchs_divergence():
    run("quantize", "llama", "out", "--scheme", "mxfp4")
    options = ["--text", "text.txt", "--samples", 3, "--length", 100, "--generate", 4]

    scores = json.loads(run("eval", "out", "--original", "llama", *options, "--json").stdout)

    windows = text.read_tokens("text.txt", letters(), 3, 100)
    own, exact = (model(windows, labels=windows) for model in (te.from_pretrained("out"), tiny_model("llama")))
    logs = [output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (own, exact)]
    divergence = torch.nn.functional.kl_div(*logs, log_target=True, reduction="batchmean")
    assert scores["tokens"] == 297
    assert scores["perplexity"] == pytest.approx(math.exp(own.loss.item()), rel=1e-4)
    assert scores["original_perplexity"] == pytest.approx(math.exp(exact.loss.item()), rel=1e-4)
    assert scores["kl_divergence"] == pytest.approx(divergence.item(), rel=1e-3)
    assert min(scores["prompt_tokens_per_second"], scores["generated_tokens_per_second"]) > 0
    assert "KL" not in run("eval", "out", *options).stdout
    rounded = te.from_pretrained("out", activations="mxfp4")(windows, labels=windows)
    scores = json.loads(run("eval", "out", "--inputs", "mxfp4", *options, "--json").stdout)
    assert scores["perplexity"] == pytest.approx(math.exp(rounded.loss.item()), rel=1e-4)
    assert rounded.loss != own.loss


def test_a_byte_order_mark_and_line_endings_change_no_token(tmp_path):
    (tmp_path / "windows.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    windows = text.read_tokens("windows.txt", letters(), 8, 40)
    assert windows.shape == (8, 40)
    assert (windows[:, 0] == 1).all()
    assert torch.equal(windows, text.read_tokens("text.txt", letters(), 8, 40))
    assert text.windows_of("abc", letters(), 8, 40).tolist() == [letters()("abc")["input_ids"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n", "is not UTF-8 text"),
        ("text".encode("utf-16-le"), "is not UTF-8 text"),
    ],
)
def test_a_file_without_text_is_refused(content, message, tmp_path):
    (tmp_path / "bad.txt").write_bytes(content)
    assert (
        f"bad.txt {message}"
        in run("quantize", "llama", "out", "-s", "nvfp4", "--calibration", "bad.txt", code=1).stderr
    )
    assert f"bad.txt {message}" in run("eval", "llama", "--text", "bad.txt", code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama", "out", "-s", "int4"], "int4"),
        (["llama", "out", "-s", "fp8", "-s", "nvfp4"], "two schemes"),
        (["llama", "out", "-s", "*.mpl=fp8"], "names no module"),
        (["llama", "out", "-s", "none"], "no layer of llama would be quantized"),
        (["llama", "out", "-s", "nvfp4", "--gptq"], "--gptq needs --calibration"),
        (["llama", "out", "-s", "nvfp4", "--activations"], "need calibration"),
        (["llama", "out", "-s", "nvfp4", "--calibration", "absent.txt"], "cannot read absent.txt"),
        (["llama", "out", "-s", "nvfp4", "--calibration", "text.txt", "--device", "tpu"], "--device is tpu"),
        (["bare", "out", "-s", "nvfp4", "--calibration", "text.txt"], "bare has no tokenizer"),
        (["llama", "llama", "-s", "nvfp4", "--overwrite"], "never overwritten"),
        (["llama", "bare", "-s", "nvfp4"], "exists and is not empty"),
        (["./absent", "out", "-s", "nvfp4"], "is not a folder"),
    ],
)
def test_a_mistake_gets_a_plain_message(arguments, message, tmp_path):
    tiny_model("llama").save_pretrained("bare")
    assert message in run("quantize", *arguments, code=1).stderr
    assert not (tmp_path / "out").exists()


def test_termination_leaves_nothing_behind(tmp_path, monkeypatch):
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(writer, "write_tensors", lambda *_: signal.raise_signal(signal.SIGTERM))
    run("quantize", "llama", "out", "-s", "nvfp4", code=128 + signal.SIGTERM)
    assert set(tmp_path.iterdir()) == before


def run_without(packages, *commands):
    """In a new process, in which importing those packages fails."""
    program = f"""
import sys
sys.modules.update(dict.fromkeys({packages!r}))
from typer.testing import CliRunner
from nybble.cli import app
for command in {commands!r}:
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    print(result.exit_code, result.stderr.strip())
"""
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.splitlines()


def test_only_the_model_commands_need_the_extra():
    commands = ["--help", "info", "tune --help", "bench --help", "quantize a b -s fp8", "inspect a", "eval a"]
    lines = run_without(["torch", "transformers"], *commands)
    assert lines == ["0 "] * 4 + ["1 nybble: this command needs torch: pip install 'nybble[models]'"] * 3


def test_a_dense_decoder_converts_without_loading_transformers():
    assert run_without(["transformers.utils"], "quantize llama out -s nvfp4")[0].startswith("0 ")


def test_distilgpt2_keeps_its_predictions():
    try:
        transformers.AutoConfig.from_pretrained(name := "distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the hub did not supply the model: {error}")

    assert "only nybble reads quantized Conv1D" in run("quantize", name, "out", "-s", "nvfp4").stderr

    options = ["--samples", 1, "--length", 128, "--generate", 0, "--json"]
    scores = json.loads(run("eval", "out", "--original", name, *options).stdout)
    assert 0 < scores["kl_divergence"] < 0.25
    assert scores["perplexity"] < 1.25 * scores["original_perplexity"]
