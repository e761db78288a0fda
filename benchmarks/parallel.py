"""Bytes and times of a training step on two ranks over Gloo, beside what `step_model.py` expects.

It runs in a network namespace of its own, whose loopback it counts and limits. That takes Linux's `unshare` and `tc`.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import step_model
import torch
import torch.distributed as dist
import typer
from timing import report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import nybble.distributed as nd
import nybble.pytorch as te
from nybble.recipe import RECIPES

RANKS = 2
MODEL = step_model.Blocks(width=512, depth=2, tokens=512)
SEQUENCE = 128
STEPS = 5

Step = Callable[[], None]


def blocks(**options: object) -> torch.nn.Sequential:
    sizes = MODEL.width, 4 * MODEL.width, 8
    plain = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True, "params_dtype": torch.bfloat16}
    return torch.nn.Sequential(*(te.TransformerLayer(*sizes, **plain, **options) for _ in range(MODEL.depth)))


def step_of(model: torch.nn.Module, recipe: str | None) -> Step:
    """Both passes. Every case gives a rank the same tokens, and so the same arithmetic."""
    x = torch.randn(SEQUENCE, MODEL.tokens // SEQUENCE, MODEL.width, dtype=torch.bfloat16, requires_grad=True)
    chosen = None if recipe is None else RECIPES[recipe]()

    def step() -> None:
        with te.autocast(enabled=chosen is not None, recipe=chosen):
            y = model(x)
        y.backward(x.detach())
        model.zero_grad()

    return step


def ddp(recipe: str, gradients: str | None) -> tuple[Step, step_model.Traffic]:
    model = DistributedDataParallel(blocks(), init_sync=False)
    if gradients is not None:
        model.register_comm_hook(None, nd.ddp_hook(gradients))
    return step_of(model, recipe), step_model.ddp(MODEL, RANKS, gradients)


def fsdp(recipe: str, weights: bool, gradients: str | None) -> tuple[Step, step_model.Traffic]:
    model, mesh = blocks(), init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    if weights:
        te.gather_weights_quantized(model, RECIPES[recipe]())
    nd.compress_fsdp(model, gradients)
    return step_of(model, recipe), step_model.fsdp(MODEL, RANKS, recipe if weights else None, gradients, scatter_cost=2)


def sequence(recipe: str | None) -> tuple[Step, step_model.Traffic]:
    model = blocks(tp_group=dist.group.WORLD, set_parallel_mode=True, sequence_parallel=True)
    whole = MODEL._replace(tokens=RANKS * MODEL.tokens)
    return step_of(model, recipe), step_model.sequence(whole, RANKS, recipe)


CASES = {
    "DDP, bf16 gradients": (ddp, "fp8", None),
    "DDP, mxfp8 gradients": (ddp, "fp8", "mxfp8"),
    "FSDP2, bf16 weights and gradients": (fsdp, "fp8", False, None),
    "FSDP2, fp8 weights": (fsdp, "fp8", True, None),
    "FSDP2, fp8 weights, mxfp8 gradients": (fsdp, "fp8", True, "mxfp8"),
    "FSDP2, nvfp4 weights and gradients": (fsdp, "nvfp4", True, "nvfp4"),
    "sequence, bf16": (sequence, None),
    "sequence, fp8": (sequence, "fp8"),
    "sequence, mxfp8": (sequence, "mxfp8"),
    "sequence, nvfp4": (sequence, "nvfp4"),
}


def loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[0])


def measured(step: Step, steps: int = STEPS) -> tuple[float, float]:
    """The median seconds of a step, and the bytes that a rank sends in one."""
    step()
    dist.barrier()
    before, seconds = loopback_bytes(), []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    dist.barrier()
    return statistics.median(seconds), (loopback_bytes() - before) / steps / RANKS


def on_rank(rank: int, store: str, gigabits: float) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    latency = measured(functools.partial(dist.all_reduce, torch.zeros(1)), 50)[0]
    link = step_model.Link(gigabits * 1e9 / 8, latency)
    alone = functools.cache(lambda recipe: measured(step_of(blocks(), recipe))[0])
    rows = []
    for name, (build, recipe, *options) in CASES.items():
        step, traffic = build(recipe, *options)
        seconds, nbytes = measured(step)
        bounds = " to ".join(f"{1000 * s:.0f}" for s in step_model.step_seconds(alone(recipe), link.seconds(traffic)))
        rows.append([name, f"{nbytes / 1e6:.2f}", f"{traffic.nbytes / 1e6:.2f}", f"{1000 * seconds:.0f}", bounds])
    if rank == 0:
        title = f"{gigabits} Gbit/s a rank; {1000 * alone('fp8'):.0f} ms of fp8 compute"
        report(title, ["Step", "MB sent", "Modelled", "ms", "Modelled"], rows)
    dist.destroy_process_group()


def main(
    gigabits: Annotated[float, typer.Option(min=0.01, help="That each rank may send in a second.")] = 1.0,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    if not isolated:
        limit = f"tc qdisc add dev lo root tbf rate {RANKS * gigabits}gbit burst 256kb latency 100ms"
        script = f'ip link set lo up && {limit} && GLOO_SOCKET_IFNAME=lo exec "$@"'
        again = sys.executable, __file__, "--isolated", "--gigabits", str(gigabits)
        sys.exit(subprocess.call(["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh", *again]))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (f"{folder}/store", gigabits), RANKS, start_method="fork")


if __name__ == "__main__":
    typer.run(main)
