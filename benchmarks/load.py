"""Time and peak resident memory of `te.from_pretrained` and a first token, on NVFP4 models in the file cache. Linux."""

import concurrent.futures
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from generate import SIZES
from timing import peak_growth, report

import nybble
import nybble.pytorch as te
from nybble.checkpoint.compressed_tensors import config_for
from nybble.checkpoint.encodings import Setting, tensors_for
from nybble.checkpoint.writer import ShardWriter
from nybble.pytorch.models.packed import matrices

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=22, **SIZES),
    "mixtral": lambda: transformers.MixtralConfig(vocab_size=32000, num_hidden_layers=4, **SIZES),
}


def write_model(config: transformers.PreTrainedConfig, folder: Path) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plain, shapes = model.state_dict(), {}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        for weight, x in matrices(module).items():
            del plain[f"{name}.{weight}"]
            if weight == "weight":
                shapes[name] = x.shape
            for part in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(weight, ()):
                shapes |= {
                    f"{name}.{e}.{part}": (x.shape[1] // (1 + (part != "w2")), x.shape[2]) for e in range(len(x))
                }
    weights = {s: te.PackedWeight(nybble.quantize(torch.randn(s) * 0.02, "nvfp4")) for s in set(shapes.values())}
    with ShardWriter(folder, 2**28) as shards:
        for name, x in plain.items():
            shards.add(name, torch.full_like(x, 0.01, device="cpu"))
        for name, shape in shapes.items():
            for key, x in tensors_for(name, weights[shape]).items():
                shards.add(key, x)
    config.quantization_config = config_for({name: Setting.of(weights[s]) for name, s in shapes.items()}, ["lm_head"])
    config.save_pretrained(folder)
    return shards.nbytes


def measure(folder: str) -> tuple[float, int]:
    """In a new process, once the libraries are imported."""
    import nybble.checkpoint.loading  # noqa: F401

    transformers.LlamaForCausalLM, transformers.MixtralForCausalLM  # noqa: B018
    seconds = []

    def load_and_generate() -> None:
        start = time.perf_counter()
        model = te.from_pretrained(folder)
        seconds.append(time.perf_counter() - start)
        model.generate(torch.ones(1, 8, dtype=torch.long), max_new_tokens=2)

    peak = peak_growth(load_and_generate)
    return seconds[0], peak


def main() -> None:
    rows = []
    for family in sys.argv[1:] or CONFIGS:
        spawn = torch.multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            size = write_model(CONFIGS[family](), Path(folder))
            seconds, peak = pool.submit(measure, folder).result()
        rows.append([family, f"{size / 1e6:.0f}", f"{seconds:.2f}", f"{peak / 1e6:.0f}", f"{peak / size:.2f}x"])
    report("te.from_pretrained", ["model", "files, MB", "seconds", "peak growth, MB", "against the files"], rows)


if __name__ == "__main__":
    main()
