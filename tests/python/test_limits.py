"""The limits of docs/limits.md, and running out of memory or disk."""

import contextlib
import json
import resource
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import Files, logits, tiny_model
from support import assert_same
from typer.testing import CliRunner

import nybble
import nybble.pytorch as te
from nybble import CheckpointError, jit, tuning
from nybble.checkpoint import streaming, text
from nybble.cli import app

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MIB = 2**20


@contextlib.contextmanager
def capped(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def spare_memory(nbytes):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return capped(resource.RLIMIT_AS, mapped + nbytes)


def full_disk(largest_file):
    return capped(resource.RLIMIT_FSIZE, largest_file)


def write_sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def model_folder(tmp_path):
    folder = Files("llama", "ct-mxfp4").write(tmp_path / "model")
    te.from_pretrained(folder)  # imports and threads need memory too
    return folder


@pytest.mark.parametrize("read", [tuning.read_log, tuning.load, text.read_text])
def test_a_huge_text_file_is_not_read(tmp_path, read):
    path = write_sparse(tmp_path / "huge", 2**31)

    with spare_memory(32 * MIB), pytest.raises(nybble.ArgumentError, match="larger than"):
        read(path)


@pytest.mark.parametrize(("line", "reason"), [("[" * 9000, "nests more than 8"), (" " * 20000 + "1", "longer than")])
def test_a_deep_or_long_line_is_skipped(tmp_path, line, reason):
    (tmp_path / "log").write_text(line + '\n{"m": 1, "n": 2, "k": 3}')

    with pytest.warns(tuning.TuningWarning, match=reason):
        assert tuning.read_log(tmp_path / "log") == [({"m": 1, "n": 2, "k": 3}, 1)]


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "hf_quant_config.json", "model.safetensors"])
def test_json_past_a_limit_is_refused(model_folder, name):
    path, frame = model_folder / name, with_length if name == "model.safetensors" else bytes
    cases = {
        "more than 32 deep": b'{"a":' * 32 + b"{}" + b"}" * 32,
        "nests": b'{"a":' + b"[" * 10**6,
        "4,000,000 items": b'{"a":[' + b"[]," * 2_000_000 + b"0]}",
        "at most 100,000,000": None,
    }
    for reason, content in cases.items():
        path.write_bytes(frame(content)) if content else write_sparse(path, 2**31, (2**30).to_bytes(8, "little"))
        with spare_memory(64 * MIB), pytest.raises(CheckpointError, match=f"{name}.*{reason}"):
            te.from_pretrained(model_folder)


@pytest.mark.parametrize("shape", [[1] * 17, [0, 2**40, 2**40]])
def test_a_shape_past_a_limit_is_refused(model_folder, shape):
    header = json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}})
    (model_folder / "model.safetensors").write_bytes(with_length(header.encode()))

    with pytest.raises(CheckpointError, match=r"x has shape .* 16 dimensions"):
        te.from_pretrained(model_folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"num_hidden_layers": 10**9}, "at most 4096"),
        ({"text_config": {"n_layer": 10**9}}, "at most 4096"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"vocab_size": 10**9}, "128,000,0.* parameters"),
        ({"hidden_size": "64"}, "cannot use"),
        ({"num_attention_heads": 0}, "cannot use"),
        ({"hidden_act": "none"}, "cannot use"),
        ({"model_type": ["llama"]}, "cannot use"),
        ({"dtype": "int8"}, "dtype is"),
    ],
)
def test_a_config_that_makes_no_model_or_a_huge_one_is_refused(model_folder, change, reason):
    path = model_folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))

    with spare_memory(64 * MIB), pytest.raises(CheckpointError, match=reason):
        te.from_pretrained(model_folder)


def test_running_out_of_memory_raises_and_changes_nothing():
    layer, x = te.Linear(256, 256, device="cpu"), torch.randn(64, 256)
    with te.autocast():
        expected = layer(x)

    with spare_memory(32 * MIB), te.autocast(), pytest.raises(MemoryError, match=r"cannot allocate \d+ bytes"):
        layer(x[:1].expand(2**22, -1))

    with te.autocast():
        assert_same(layer(x), expected)


def test_freed_blocks_are_given_back_before_memory_runs_out():
    def codes(mib):
        return nybble.quantize(torch.ones(4096).expand(256 * mib, -1), "mxfp8")

    codes(90)
    with spare_memory(30 * MIB):
        assert codes(50).data[-1].eq(0x78).all()  # 256, under a scale of 2^-8


def test_a_command_that_runs_out_of_memory_says_so(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "in")
    monkeypatch.setattr(streaming, "mapped", lambda _: torch.empty(2**55))

    result = command("quantize", tmp_path / "in", tmp_path / "out", "-s", "fp8")

    assert (result.exit_code, "nybble: out of memory" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_full_disk_loses_no_model(model_folder, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "in")
    model, before = te.from_pretrained(model_folder), snapshot(tmp_path)

    with full_disk(20_000):
        result = command("quantize", tmp_path / "in", model_folder, "-s", "fp8", "--overwrite")
        with pytest.raises(OSError, match="too large"):
            model.save_pretrained(model_folder)

    assert (result.exit_code, "too large" in result.stderr) == (1, True)
    assert snapshot(tmp_path) == before
    assert logits(te.from_pretrained(model_folder)).equal(logits(model))


def test_a_full_disk_loses_no_record_and_fails_no_product(tmp_path):
    x, path = torch.ones(8, 8), tmp_path / "lines"
    record = tuning.Record(tuning.explain(x, x).problem, tuning.explain(x, x).solution)
    for _ in range(50):
        tuning.save(path, record)
    before = path.read_bytes()

    with full_disk(len(before) + 10):
        with pytest.raises(nybble.ArgumentError, match="cannot write"):
            tuning.save(path, record)
        with tuning.log(path):
            assert nybble.matmul(x, x).eq(8).all()

    assert path.read_bytes() == before


def test_a_full_disk_loses_no_plot(tmp_path):
    pytest.importorskip("matplotlib.figure")
    (tmp_path / "plot.svg").write_text("old")

    with full_disk(3000):
        result = command("bench", "-m8", "-n8", "-k8", "--seconds=0", "--rotate=0", "--plot", tmp_path / "plot.svg")

    assert (result.exit_code, snapshot(tmp_path)) == (1, {tmp_path / "plot.svg": b"old"})


def test_a_full_disk_is_named_when_code_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path))

    with full_disk(3000), pytest.raises(nybble.DeviceError, match="TMPDIR"):
        jit.function(lambda x: x * 0.731)(torch.ones(4))

    assert snapshot(tmp_path) == {}
