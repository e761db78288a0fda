"""`nybble quantize` against compressed-tensors' own conversion and against moving the bytes, each as a new process.

The peer is `model_free_ptq` of llmcompressor, which drives the converter of compressed-tensors from file to file.
The input is a random bfloat16 Llama, in the system's file cache.
"""

import importlib.util
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from timing import in_new_process, report

from nybble.checkpoint.source import _decoder_shapes
from nybble.checkpoint.writer import ShardWriter, write_json

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 32000}
CONFIG |= {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
PEER_SCHEMES = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "fp8_row": "FP8_DYNAMIC", "fp8_block2d": "FP8_BLOCK"}

OURS = "from nybble.cli import app, common; common.require_models(); import nybble.checkpoint.streaming"
COPY = """
import os, pathlib
buffer = bytearray(1 << 20)
for path in pathlib.Path({source!r}).glob("*.safetensors"):
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer): pass
os.mkdir({out!r})
with open({out!r} + "/bytes", "wb", buffering=0) as file:
    for _ in range({written} >> 20): file.write(buffer)
    os.fsync(file.fileno())
"""


def write_model(folder: Path, layers: int) -> None:
    config = CONFIG | {"num_hidden_layers": layers}
    values = (torch.randn(CONFIG["vocab_size"] * CONFIG["hidden_size"]) * 0.02).bfloat16()
    folder.mkdir()
    with ShardWriter(folder, 2**29) as shards:
        for name, (rows, columns) in _decoder_shapes(config).items():
            shards.add(name, values[: rows * columns].view(rows, columns))
        norms = [f"layers.{i}.{name}_layernorm" for i in range(layers) for name in ("input", "post_attention")]
        for name in (*norms, "norm"):
            shards.add(f"model.{name}.weight", values.new_ones(CONFIG["hidden_size"]))
    write_json(folder / "config.json", config)
    os.sync()


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def timed(imports: str, work: str, out: Path) -> tuple[float, float]:
    """Seconds with start-up, and without."""
    shutil.rmtree(out, ignore_errors=True)
    return in_new_process(imports, work)


def ours(source: Path, out: Path, *options: str) -> tuple[float, float]:
    return timed(OURS, f"app({['quantize', str(source), str(out), *options]}, standalone_mode=False)", out)


def copy_as_many_bytes(source: Path, out: Path) -> tuple[float, float]:
    """Replaces `out` by as many bytes."""
    return timed("", COPY.format(source=str(source), out=str(out), written=size_of(out)), out)


def peer(source: Path, out: Path, scheme: str) -> tuple[float, float]:
    options = f"scheme={PEER_SCHEMES[scheme]!r}, ignore=['lm_head', 'model.embed_tokens'], device='cpu'"
    return timed("from llmcompressor import model_free_ptq", f"model_free_ptq('{source}', '{out}', {options})", out)


def main(
    scheme: Annotated[str, typer.Option(help=", ".join(PEER_SCHEMES))] = "nvfp4",
    layers: Annotated[int, typer.Option(help="22 make 1.1 billion parameters.")] = 22,
    rounds: int = 3,
    model: Annotated[Path | None, typer.Option(help="Keeps the input here, for later runs.")] = None,
) -> None:
    times: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        source, out = model or Path(temporary, "in"), Path(temporary, "out")
        if not source.exists():
            write_model(source, layers)
        ours(source, out, "-s", scheme, "--no-search")  # the first to write pays for pages that others then reuse
        for _ in range(rounds):
            results = {"nybble, round to nearest": ours(source, out, "-s", scheme, "--no-search")}
            results["reading the input, writing as many bytes"] = copy_as_many_bytes(source, out)
            if "fp4" in scheme:
                results["nybble, scale search"] = ours(source, out, "-s", scheme)
            if importlib.util.find_spec("llmcompressor"):
                results["compressed-tensors"] = peer(source, out, scheme)
            for name, result in results.items():
                times.setdefault(name, []).append(result)
        layers = json.loads((source / "config.json").read_text())["num_hidden_layers"]
        title = f"{layers} layers, {size_of(source) / 1e9:.2f} GB, to {scheme}"
    medians = {name: [statistics.median(column) for column in zip(*runs, strict=True)] for name, runs in times.items()}
    base = medians["nybble, round to nearest"]
    rows = [
        [name, *(f"{own:.2f} s ({own / first:.1f}x)" for own, first in zip(seconds, base, strict=True))]
        for name, seconds in medians.items()
    ]
    report(title, ["", "With start-up", "The work alone"], rows)


if __name__ == "__main__":
    typer.run(main)
