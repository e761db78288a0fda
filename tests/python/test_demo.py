import codecs
import importlib
import math
import re
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import nybble

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "".join(f"Line {number} of a naïve text.\n" for number in range(500))

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def demo(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    module = importlib.import_module("train_gpt")
    monkeypatch.setattr(module, "BATCH", 2)
    return module


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture
def run(demo, tmp_path):
    app = typer.Typer()
    app.command()(demo.main)
    arguments = ["--steps", "2", "--out", str(tmp_path / "out")]
    return lambda *more: CliRunner().invoke(app, [*arguments, *map(str, more)], catch_exceptions=False)


def assert_one_line_error(result, *words):
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert all(word in line for word in words)


def test_the_demo_reports_every_recipe_and_saves_a_plot(run, text, tmp_path):
    result = run("--text", text)

    assert result.exit_code == 0
    assert nybble.cpu.target() in result.output
    names = re.findall(r"^ +(\w+) +\d\.\d{4} +[+-][\d.]+%", result.output, re.MULTILINE)
    assert names[0] in ("bf16", "fp32")
    assert names[1:] == list(nybble.recipe.RECIPES)
    assert (tmp_path / "out" / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_baseline_is_fp32_where_bf16_is_slow(run, text, monkeypatch):
    monkeypatch.setattr(nybble.cpu, "target", lambda: "avx2")

    assert "baseline is fp32" in run("--text", text, "--recipes", "fp8").output


def test_runs_repeat_and_differ_only_by_their_recipe(demo, text):
    corpus = demo.load_corpus(text, demo.CONTEXT)

    plain, first, second = (
        demo.train(name, corpus, steps=4, seed=1, device=torch.device("cpu"), bf16=False)
        for name in ("fp32", "nvfp4", "nvfp4")
    )

    assert first.training_losses == second.training_losses != plain.training_losses
    assert first.training_losses[0] == pytest.approx(plain.training_losses[0], rel=0.01)
    assert first.held_out_loss < math.log(256)
    assert first.linear_bytes / plain.linear_bytes == pytest.approx(4.5 / 32)  # bits a value, scales included


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["plain", "bom"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_endings_change_nothing(demo, text, mark, newline):
    expected = demo.load_corpus(text, demo.CONTEXT)
    text.write_bytes(mark + TEXT.replace("\n", newline).encode())

    assert all(map(torch.equal, demo.load_corpus(text, demo.CONTEXT), expected))


def test_the_default_text_holds_out_enough(demo):
    assert demo.load_corpus(None, demo.CONTEXT).held_out.numel() > 30_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (TEXT.encode("utf-16"), "not UTF-8"), (b"", "too short"), (b"Hello.\n", "too short")],
    ids=["missing", "undecodable", "empty", "short"],
)
def test_a_bad_file_gives_one_line_that_names_the_cause(run, tmp_path, content, cause):
    path = tmp_path / "bad.txt"
    if content is not None:
        path.write_bytes(content)

    assert_one_line_error(run("--text", path), str(path), cause)


@pytest.mark.parametrize("option", ["--recipes", "--device"])
def test_a_bad_name_gives_one_line_that_names_the_option(run, option):
    assert_one_line_error(run(option, "abacus"), option, "abacus")
