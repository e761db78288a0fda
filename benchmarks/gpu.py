"""nybble on a GPU: layers, the quantizer, products, users' code and first use. Titles give the targets for an H100.

Each part runs even if another has failed. `--rehearse` runs them all on tiny CPU tensors, to check this file itself.
"""

import functools
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable

import torch
import torch.nn.functional as F
from linear import step
from timing import Work, race, report

import nybble
import nybble.pytorch as te
from nybble import fused, jit
from nybble.recipe import RECIPES, MXFP4BlockScaling

REHEARSING = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSING else "cuda"
SIDE = 64 if REHEARSING else 8192
BF16 = {"dtype": torch.bfloat16, "device": DEVICE}
CHOSEN = {name: kind() for name, kind in RECIPES.items()} | {
    "mxfp4 regrouped": MXFP4BlockScaling(narrow_cores="regroup")
}


def race_on_gpu(contenders: dict[str, Work], calls: int = 10) -> dict[str, float]:
    """Waits for the GPU after every `calls`, so that the queue hides the host's time but not the GPU's."""

    def batch(work: Work) -> None:
        for _ in range(calls):
            work()
        torch.get_device_module(DEVICE).synchronize()

    times = race({name: functools.partial(batch, work) for name, work in contenders.items()}, seconds=0.2, rounds=5)
    return {name: seconds / calls for name, seconds in times.items()}


def quantizer() -> None:
    x = torch.randn(2 * SIDE, SIDE, **BF16)
    out = torch.empty_like(x)
    works = {name: functools.partial(nybble.quantize, x, name) for name in nybble.SCHEMES}
    times = race_on_gpu({"copy": lambda: out.copy_(x)} | works)
    copy_rate = 2 * x.nbytes / times["copy"]

    def rate(name: str) -> float:
        q = works[name]()
        reads = 2 if q.scheme.block in ("tensor", "row") or q.global_scale is not None else 1
        return (reads * x.nbytes + q.nbytes) / times[name]

    rows = [[name, f"{times[name] * 1e6:.0f}", f"{rate(name) / copy_rate:.0%}"] for name in works]
    report(
        f"Quantize bfloat16 (target 90%); a copy moves {copy_rate / 1e12:.2f} TB/s",
        ["", "us", "bytes moved, of a copy's rate"],
        rows,
    )


def large_layer() -> None:
    x, grad = torch.randn(SIDE, SIDE, **BF16).requires_grad_(), torch.randn(SIDE, SIDE, **BF16)
    works = {"nn.Linear": step(torch.nn.Linear(SIDE, SIDE, **BF16), x, grad, None)} | {
        name: step(te.Linear(SIDE, SIDE, params_dtype=torch.bfloat16, device=DEVICE), x, grad, recipe)
        for name, recipe in CHOSEN.items()
    }
    times = race_on_gpu(works, calls=5)
    targets = {
        "fp8_delayed": 1.65,
        "fp8": 1.55,
        "fp8_row": 1.5,
        "fp8_block": 1.5,
        "mxfp4 regrouped": 1.4,
        "nn.Linear": 1,
    }
    rows = [
        [name, f"{seconds * 1e3:.2f}", f"{times['nn.Linear'] / seconds:.2f}x", f"{targets.get(name, 0.85)}x"]
        for name, seconds in times.items()
    ]
    report(f"Linear forward and backward, {SIDE} tokens and sides", ["", "ms", "speed", "target"], rows)


def bare_product() -> None:
    a, w = (torch.randn(SIDE, SIDE, **BF16) for _ in range(2))
    qa, qw = nybble.quantize(a, "fp8"), nybble.quantize(w, "fp8")
    codes = qa.data.view(torch.float8_e4m3fn), qw.data.view(torch.float8_e4m3fn).T
    times = race_on_gpu(
        {
            "PyTorch bf16": lambda: a @ w.T,
            "torch._scaled_mm": lambda: torch._scaled_mm(*codes, qa.scales[0], qw.scales[0], out_dtype=torch.bfloat16),
            "nybble.linear": lambda: nybble.linear(qa, qw),
        }
    )
    report(
        "Per-tensor FP8 product",
        ["", "TFLOP/s"],
        [[name, f"{2 * SIDE**3 / t / 1e12:.0f}"] for name, t in times.items()],
    )


def torchao_layer() -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    x, grad = torch.randn(SIDE, SIDE, **BF16).requires_grad_(), torch.randn(SIDE, SIDE, **BF16)
    theirs = convert_to_float8_training(
        torch.nn.Linear(SIDE, SIDE, **BF16), config=Float8LinearConfig(emulate=REHEARSING)
    )
    ours = te.Linear(SIDE, SIDE, params_dtype=torch.bfloat16, device=DEVICE)
    works = {
        "torchao float8, compiled": step(torch.compile(theirs), x, grad, None),
        "fp8": step(ours, x, grad, CHOSEN["fp8"]),
    }
    report("Against torchao", ["", "ms"], [[name, f"{t * 1e3:.2f}"] for name, t in race_on_gpu(works, calls=5).items()])


def graphed(work: Work) -> Work:
    if REHEARSING:
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def small_layer() -> None:
    x = torch.randn(16, 256, **BF16).requires_grad_()
    works: dict[str, Work] = {"nn.Linear": functools.partial(torch.nn.Linear(256, 256, **BF16), x)}
    for name, recipe in CHOSEN.items():
        layer = te.Linear(256, 256, params_dtype=torch.bfloat16, device=DEVICE)
        works[name] = functools.partial(te.autocast(recipe=recipe)(layer), x)
    eager = race_on_gpu(works, calls=100)
    replayed = race_on_gpu({name: graphed(work) for name, work in works.items()}, calls=100)
    rows = [
        [name, *(f"{t[name] * 1e6:.1f} ({t[name] / t['nn.Linear']:.2f}x)" for t in (eager, replayed))] for name in works
    ]
    report("A small forward pass, us (time over nn.Linear's)", ["", "eager (target 2x)", "in a graph (1.1x)"], rows)


FIRST_USE = """
import sys, time, torch, nybble.pytorch as te
from nybble import jit
from nybble.recipe import RECIPES
device = sys.argv[1]
y = torch.zeros(1, device=device)
x = torch.randn(256, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
(x @ x).backward(x.detach())
for kind in RECIPES.values():
    layer = te.Linear(256, 256, params_dtype=torch.bfloat16, device=device)
    start = time.perf_counter()
    te.autocast(recipe=kind())(layer)(x).backward(x.detach())
    torch.get_device_module(device).synchronize()
    print(f"{time.perf_counter() - start:.3f}")
for first_call in (
    lambda: jit.function(lambda a, g: a * jit.silu(g))(x.detach(), x.detach(), out_scheme="mxfp8"),
    lambda: jit.compile("__global__ void f(float* y) { *y = 1; }")["f"].launch(1, 1, y),
):
    start = time.perf_counter()
    first_call()
    print(f"{time.perf_counter() - start:.3f}")
"""


def first_use() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NYBBLE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", FIRST_USE, DEVICE]
        cold, cached = (subprocess.check_output(command, env=environment, text=True).split() for _ in range(2))
    targets = ["2, 0.1"] * len(RECIPES) + ["0.3, 0.02"] * 2
    rows = zip([*RECIPES, "jit.function", "jit.compile"], cold, cached, targets, strict=True)
    report("First use of each in turn, s", ["", "cold", "cached", "targets"], rows)


def split_precision() -> None:
    torch.set_float32_matmul_precision("highest")
    a, b = torch.randn(2, SIDE, SIDE, device=DEVICE)
    works = {name: functools.partial(nybble.matmul, a, b, precision=name) for name in ("tf32", "bf16x3", "bf16x6")}
    times = race_on_gpu({"PyTorch": lambda: a @ b} | works, calls=2)
    rows = [[name, f"{times['PyTorch'] / times[name]:.2f}x"] for name in works]
    report("Float32 operands, over PyTorch's strict float32", ["precision", "speed (target for bf16x3: 3x)"], rows)


def few_tokens() -> None:
    w = torch.randn(SIDE, SIDE * 7 // 2, **BF16)
    weights = {name: nybble.quantize(w, name) for name in ("mxfp4", "nvfp4", "fp8_row")}
    rows = []
    for tokens in (1, 4, 16, 64):
        x = torch.randn(tokens, w.shape[1], **BF16)
        works = {name: graphed(functools.partial(nybble.linear, x, q)) for name, q in weights.items()}
        times = race_on_gpu({"bf16": graphed(functools.partial(torch.mm, x, w.T))} | works)
        rows.append([str(tokens), *(f"{times['bf16'] / times[name]:.2f}x" for name in weights)])
    report(
        f"Packed weights of {list(w.shape)} in a graph, over bfloat16 (4-bit target to 16 tokens: 3.2x)",
        ["tokens", *weights],
        rows,
    )


def fusion() -> None:
    x, gate = torch.randn(2, SIDE, SIDE, **BF16)
    weight, codes = torch.ones(SIDE, **BF16), torch.empty(SIDE, SIDE, dtype=torch.uint8, device=DEVICE)
    traced, compiled = jit.function(lambda a, g: a * jit.silu(g)), torch.compile(lambda a, g: a * F.silu(g))
    pairs: dict[str, tuple[Work, Work, float]] = {
        "jit.function": (lambda: traced(x, gate), lambda: compiled(x, gate), 1)
    }
    for scheme, target in (("mxfp8", 2), ("fp8", 1.5)):
        pairs[f"layer norm, {scheme}"] = (
            functools.partial(fused.norm, x, weight, request=scheme),
            lambda scheme=scheme: nybble.quantize(F.layer_norm(x, [SIDE], weight), scheme),
            target,
        )
        pairs[f"GELU, {scheme}"] = (
            functools.partial(fused.activation, x, "gelu", scheme),
            lambda scheme=scheme: nybble.quantize(F.gelu(x), scheme),
            target,
        )
    pairs["jit.function, mxfp8"] = (
        lambda: traced(x, gate, out_scheme="mxfp8"),
        lambda: nybble.quantize(compiled(x, gate), "mxfp8"),
        2,
    )
    rows = []
    for name, (ours, peer, target) in pairs.items():
        times = race_on_gpu({"ours": ours, "peer": peer, "copy": lambda: codes.copy_(x.view(torch.int16))})
        ratios = (f"{times[other] / times['ours']:.2f}x" for other in ("peer", "copy"))
        rows.append([name, *ratios, f"{target}x"])
    columns = ["", "over PyTorch, then quantize", "over a copy of one input to bytes", "target for the first"]
    report("Fused with the quantizer", columns, rows)


def launch() -> None:
    kernel = jit.compile("__global__ void axpy(float* y, const float* x, float a, int n) { *y += a * *x * n; }")["axpy"]
    y, x = torch.zeros(2, 1, device=DEVICE)
    works = {"jit.compile": lambda: kernel.launch(1, 1, y, x, 1.0, 1), "PyTorch's add_": lambda: y.add_(x)}
    rows = [[name, f"{seconds * 1e6:.1f}"] for name, seconds in race_on_gpu(works, calls=100).items()]
    report("A launch from Python", ["", "us (target 5)"], rows)


def main() -> int:
    parts: list[Callable[[], None]] = [large_layer, quantizer, few_tokens, split_precision, bare_product, small_layer]
    parts += [launch, first_use, fusion, torchao_layer]  # the last two wait for torch.compile
    failures = 0
    for part in parts:
        try:
            part()
        except Exception:
            traceback.print_exc()
            failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
