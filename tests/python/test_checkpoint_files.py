"""The reader and writer of shards, against the safetensors package."""

import errno
import json
import pathlib

import pytest
import torch
from checkpoints import Files, tiny_model
from safetensors.torch import load_file, save_file

import nybble.pytorch as te
from nybble import CheckpointError
from nybble.checkpoint import writer
from nybble.checkpoint.reader import DTYPES, Checkpoint
from nybble.checkpoint.writer import ShardWriter, staged_folder

pytestmark = pytest.mark.cpu_only


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def facts(x):
    return x.dtype, x.shape, x.contiguous().flatten().view(torch.uint8).tolist() if x.numel() else []


@pytest.mark.parametrize("shard_bytes", [1, 100, 2**20])
def test_tensors_of_every_type_cross_both_ways(tmp_path, shard_bytes):
    tensors = {name: torch.randint(2, (3, 8), dtype=torch.uint8).view(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "strided": torch.randn(4, 3).T}
    with ShardWriter(tmp_path, shard_bytes) as shards:
        for name, x in tensors.items():
            shards.add(name, x)
    theirs = {name: x for file in tmp_path.glob("*.safetensors") for name, x in load_file(file).items()}
    (tmp_path / "again").mkdir()
    save_file({name: x.clone() for name, x in theirs.items()}, tmp_path / "again/model.safetensors")

    for folder in (tmp_path, tmp_path / "again"):
        found = {name: facts(entry.read()) for name, entry in Checkpoint(folder).items()}
        assert found == {name: facts(x) for name, x in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [{"dtype": "F3"}, {"dtype": []}, {"shape": [3]}, {"shape": [-1, -2]}, {"shape": 2}, {"data_offsets": [4, 12]}],
)
def test_a_header_that_does_not_add_up_is_refused(tmp_path, change):
    fields = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"first": fields, "second": fields | {"data_offsets": [8, 16]} | change}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))

    with pytest.raises(CheckpointError, match="second"):
        Checkpoint(tmp_path)


def test_a_folder_is_overwritten_only_when_asked(tmp_path):
    Files("llama", "ct-mxfp4").write(tmp_path, shards=2)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="not empty"), staged_folder(tmp_path):
        pytest.fail("it must refuse before any work is done")

    te.from_pretrained(tmp_path).save_pretrained(tmp_path)

    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(("owner", "step"), [(writer, "write_tensors"), (writer, "_sync"), (pathlib.Path, "rename")])
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_failed_save_leaves_all_as_it_was(tmp_path, monkeypatch, failure, owner, step, name):
    model = te.from_pretrained(Files("llama", "ct-mxfp4").write(tmp_path / "old", shards=2))
    before, real, calls = snapshot(tmp_path), getattr(owner, step), []

    def failing(*arguments):
        calls.append(arguments)
        is_last_move = step == "rename" and arguments[1] in (tmp_path / "new", tmp_path / "old/config.json")
        if (is_last_move and arguments[0].parent.suffix != ".old") if step == "rename" else len(calls) == 2:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(owner, step, failing)
    with pytest.raises(type(failure)):
        model.save_pretrained(tmp_path / name, max_shard_size=20_000)

    assert snapshot(tmp_path) == before


def test_an_interrupt_just_after_a_move_loses_no_file(tmp_path, monkeypatch):
    model = te.from_pretrained(Files("llama", "ct-mxfp4").write(tmp_path))
    before, real = snapshot(tmp_path), pathlib.Path.rename

    def interrupted(source, destination):
        real(source, destination)
        if source == tmp_path / "config.json":
            raise KeyboardInterrupt

    monkeypatch.setattr(pathlib.Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path)

    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_a_quantized_model_does_not_replace_its_original(tmp_path, scheme):
    tiny_model("llama").save_pretrained(tmp_path)
    before, model = snapshot(tmp_path), te.quantize_weights(te.from_pretrained(tmp_path), scheme)

    with pytest.raises(CheckpointError, match=r"_proj\.weight would be lost or rounded"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="safe_serialization"):
        model.save_pretrained(tmp_path / "new", safe_serialization=False)
    with pytest.raises(CheckpointError, match="state_dict has another"):
        model.save_pretrained(tmp_path / "new", state_dict={name: x + 1 for name, x in model.state_dict().items()})

    assert snapshot(tmp_path) == before
