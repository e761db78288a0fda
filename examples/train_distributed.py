"""Trains the demo's GPT on several ranks, which together take the batches that `train_gpt.py` takes alone.

torchrun --nproc-per-node 2 examples/train_distributed.py --strategy fsdp --gradients mxfp8
"""

import enum
import logging
import os
import sys
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from corpus import Corpus, load_corpus
from gpt import GPT
from optimization import has_fast_bf16, run_steps
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from train_gpt import BATCH, CONTEXT, LEARNING_RATE

import nybble
import nybble.distributed as nd
import nybble.pytorch as te
from nybble.recipe import RECIPES, Recipe

HELD_OUT_BATCHES = 16


class Strategy(enum.Enum):
    DDP = "ddp"
    FSDP = "fsdp"
    TENSOR = "tensor"


def replicate(model: GPT, gradients: str | None) -> nn.Module:
    ddp = DistributedDataParallel(model)
    if gradients is not None:
        ddp.register_comm_hook(None, nd.ddp_hook(gradients))
    return ddp


def shard(model: GPT, mesh: DeviceMesh, recipe: Recipe | None, gradients: str | None) -> nn.Module:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    if recipe is not None:
        te.gather_weights_quantized(model, recipe)
    return nd.compress_fsdp(model, gradients)


def share_out_heads(model: GPT, mesh: DeviceMesh) -> nn.Module:
    """PyTorch's own tensor parallelism. Converted layers take its DTensors, and share their amaxes."""
    ranks = mesh.size()
    plan = {"qkv": ColwiseParallel(), "out": RowwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        if block.heads % ranks:
            sys.exit(f"error: --strategy tensor has {ranks} ranks, expected a divisor of the {block.heads} heads")
        with torch.no_grad():  # each rank's rows become its own queries, keys and values
            block.qkv.weight.copy_(block.qkv.weight.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2).clone())
        block.heads //= ranks
        parallelize_module(block, mesh, plan)
    model.bias = model.bias.chunk(ranks, 1)[mesh.get_local_rank()]
    return model


def train(
    corpus: Corpus, strategy: Strategy, recipe: Recipe | None, gradients: str | None, steps: int, seed: int, bf16: bool
) -> tuple[float, float]:
    """The held-out loss, and the seconds that a step takes."""
    mesh = init_device_mesh("cuda" if dist.get_backend() == "nccl" else "cpu", (dist.get_world_size(),))
    torch.manual_seed(seed)
    gpt = GPT(CONTEXT).to(mesh.device_type)
    if recipe is not None:
        te.convert(gpt)
    if strategy is Strategy.TENSOR:
        model = share_out_heads(gpt, mesh)
    else:
        model = replicate(gpt, gradients) if strategy is Strategy.DDP else shard(gpt, mesh, recipe, gradients)

    def forward(windows: Tensor) -> Tensor:
        """This rank's loss. The mean over the ranks is that of all `windows`."""
        own = windows if strategy is Strategy.TENSOR else windows.tensor_split(mesh.size())[mesh.get_local_rank()]
        with (
            torch.autocast(mesh.device_type, torch.bfloat16, enabled=bf16),
            te.autocast(enabled=recipe is not None, recipe=recipe),
        ):
            loss = model(own.to(mesh.device_type, torch.long))
        return loss if own is windows else loss * (len(own) * mesh.size() / len(windows))

    optimizer = te.optimizers.FusedAdam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    batches = torch.randint(len(corpus.training), (steps, BATCH), generator=torch.Generator().manual_seed(seed))
    _, seconds = run_steps(forward, optimizer, (corpus.training[batch] for batch in batches), steps)

    with torch.no_grad():
        held_out = torch.stack([forward(part) for part in corpus.held_out.split(BATCH)[:HELD_OUT_BATCHES]]).mean()
    dist.all_reduce(held_out)
    return held_out.item() / mesh.size(), seconds


def main(
    strategy: Annotated[Strategy, typer.Option(help="How the ranks share the work.")] = Strategy.DDP,
    recipe: Annotated[str, typer.Option(help="Of the layers, or none.")] = "mxfp8",
    gradients: Annotated[str, typer.Option(help="The scheme in which DDP or FSDP sends gradients, or none.")] = "none",
    steps: Annotated[int, typer.Option(min=1)] = 100,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of weights, batches and rounding.")] = 0,
    backend: Annotated[str, typer.Option(help="gloo or nybble for CPUs, nccl for GPUs.")] = "gloo",
) -> None:
    """Trains a small GPT under torchrun with DDP, FSDP2 or tensor parallelism."""
    for option, value, choices in (("recipe", recipe, RECIPES), ("gradients", gradients, nybble.SCHEMES)):
        if value not in ("none", *choices):
            sys.exit(f"error: --{option} is {value!r}, expected none or one of: {', '.join(choices)}")
    if strategy is Strategy.TENSOR and gradients != "none":
        sys.exit("error: --gradients is given, but --strategy tensor sends no gradients of weights")
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"error: start this with torchrun --nproc-per-node 2 {sys.argv[0]}")
    if strategy is not Strategy.TENSOR and int(os.environ["WORLD_SIZE"]) > BATCH:
        sys.exit(f"error: there are {os.environ['WORLD_SIZE']} ranks, expected at most the batch's {BATCH} sequences")

    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    logging.getLogger("nybble").setLevel(logging.ERROR)  # or `convert` lists the embedding and the head on every rank
    chosen, wire = None if recipe == "none" else RECIPES[recipe](), None if gradients == "none" else gradients
    bf16 = has_fast_bf16("cuda" if backend == "nccl" else "cpu")
    loss, seconds = train(load_corpus(None, CONTEXT), strategy, chosen, wire, steps, seed, bf16)
    if dist.get_rank() == 0:
        print(
            f"{strategy.value} on {dist.get_world_size()} ranks, recipe {recipe}, gradients {gradients}: "
            f"held-out loss {loss:.4f} after {steps} steps of {1000 * seconds:.0f} ms"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
