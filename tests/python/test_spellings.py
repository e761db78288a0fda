"""Files and names as people save and type them read like clean ones."""

import json
import os

import pytest
import torch
from checkpoints import Files, logits, tiny_model
from test_cli_models import PROSE, letters, run

import nybble
import nybble.pytorch as te
from nybble import fused
from nybble.checkpoint.reader import Checkpoint

pytestmark = pytest.mark.cpu_only

NAMED_FIELDS = {"quant_method", "quant_algo", "format", "type", "strategy", "activation_scheme", "fmt", "qscheme"}
X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0), device="cpu")
CALLS = {
    "nvfp4_2d": lambda name: nybble.quantize(X, name).dequantize(),
    "column": lambda name: nybble.quantize(X, "mxfp4", axis=name).dequantize(),
    "float32": lambda name: nybble.quantize(X, nybble.scheme("fp8", scale_format=name)).dequantize(),
    "row": lambda name: nybble.quantize(X, nybble.scheme("fp8", block=name)).dequantize(),
    "gfx942": lambda name: nybble.quantize(X, nybble.scheme("fp8").on(name)).data,
    "e5m2fnuz": lambda name: nybble.encode(X, name),
    "down": lambda name: nybble.encode(X, "e8m0", rounding=name),
    "bf16x3": lambda name: nybble.matmul(X, X.T, precision=name),
    "gelu_tanh": lambda name: fused.activation(X, name).plain,
    "blocked,strip=32": lambda name: nybble.matmul(X, X.T, solution=name),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_name_has_any_letter_case(name):
    assert CALLS[name](name.upper()).equal(CALLS[name](name))


def save_as_notepad_does(folder):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent="\t", ensure_ascii=False)
        path.write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("dialect", ["ct-nvfp4", "ct-fp8", "modelopt-nvfp4", "deepseek", "quark-fp8-row"])
def test_a_config_that_was_edited_by_hand(tmp_path, dialect):
    def swap_case(fields):
        return fields | {name: fields[name].swapcase() for name in NAMED_FIELDS if isinstance(fields.get(name), str)}

    files = Files("llama", dialect)
    expected = logits(te.from_pretrained(files.write(tmp_path / "clean")))
    quantization = json.loads(json.dumps(files.config["quantization_config"]), object_hook=swap_case)
    files.config |= {"quantization_config": quantization, "note": "量子化 für später"}
    save_as_notepad_does(files.write(tmp_path / "edited", shards=2))

    assert logits(te.from_pretrained(tmp_path / "edited")).equal(expected)


@pytest.mark.parametrize("name", ["мои модели [v2] 100%", "模" * 80])
def test_commands_take_any_folder_and_edited_files(tmp_path, name):
    def scores(parent, is_edited):
        source, out, text = parent / name, parent / "out" / name, parent / f"{name[:9]}.txt"
        tiny_model("llama").save_pretrained(source)
        letters().save_pretrained(source)
        text.write_text(PROSE[:500], encoding="utf-8")
        if is_edited:
            save_as_notepad_does(source)
        run("quantize", source, f"{out}{os.sep}", "-s", "NVFP4", "--calibration", text, "--samples", 2, "--length", 16)
        result = run("eval", out, "--original", source, "--text", text, "--length", 16, "--generate", 0, "--json")
        return len(Checkpoint(out)), json.loads(result.stdout)["kl_divergence"]

    assert scores(tmp_path / "edited", True) == scores(tmp_path / "clean", False)
