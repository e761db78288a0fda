"""Trains one small GPT unquantized and then under each recipe, from the same weights on the same batches.

Low precision takes two calls, `te.convert` and `te.autocast`, both in `train`.
"""

import logging
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from corpus import Corpus, TextError, load_corpus
from gpt import GPT
from optimization import has_fast_bf16, run_steps
from report import Result, activation_bytes, save_plot, table
from rich.console import Console
from rich.progress import track
from torch import Tensor

import nybble
import nybble.pytorch as te
from nybble.recipe import RECIPES

CONTEXT = 64
BATCH = 16
LEARNING_RATE = 2e-3

console = Console(highlight=False, markup=False)


def train(name: str, corpus: Corpus, steps: int, seed: int, device: torch.device, bf16: bool) -> Result:
    """One run, under the recipe called `name`. The baseline's name is not a recipe's."""
    recipe = RECIPES[name]() if name in RECIPES else None
    torch.manual_seed(seed)
    model = GPT(CONTEXT).to(device)
    if recipe is not None:
        te.convert(model)  # the embedding and the output head stay unquantized

    def forward(windows: Tensor) -> Tensor:
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=bf16),
            te.autocast(enabled=recipe is not None, recipe=recipe),
        ):
            return model(windows.to(device, torch.long))

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    # Stochastic rounding draws from the global generator, so batches have their own.
    batches = torch.randint(len(corpus.training), (steps, BATCH), generator=torch.Generator().manual_seed(seed))
    progress = track((corpus.training[batch] for batch in batches), f"{name:<12}", steps, console=console)
    losses, seconds = run_steps(forward, optimizer, progress, steps)

    with torch.no_grad():
        held_out = sum(forward(part).item() * len(part) for part in corpus.held_out.split(BATCH)) / len(corpus.held_out)
    memory = activation_bytes(model, forward, corpus.training[:BATCH])
    return Result(name, losses, held_out, BATCH * CONTEXT / seconds, *memory)


def main(
    recipes: Annotated[str, typer.Option(help="Names, with commas between.")] = ", ".join(RECIPES),
    steps: Annotated[int, typer.Option(min=1, help="Of each run.")] = 400,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of weights, batches and rounding.")] = 0,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 file.", show_default="Python's reference manual")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the plot.")] = Path("out"),
    device: Annotated[str, typer.Option(help="A PyTorch device.")] = "cpu",
    bf16: Annotated[
        bool | None,
        typer.Option("--bf16/--fp32", help="The type of what is not quantized.", show_default="bf16 if it is fast"),
    ] = None,
) -> None:
    """Trains a small GPT unquantized and under each recipe, and compares loss, speed and memory."""
    names = list(dict.fromkeys(recipes.lower().replace(",", " ").split()))
    if unknown := [name for name in names if name not in RECIPES]:
        sys.exit(f"error: --recipes has {unknown[0]!r}, expected some of: {', '.join(RECIPES)}")
    try:
        where = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the second from a PyTorch built without that device
        sys.exit(f"error: cannot use --device {device}: {str(error).splitlines()[0]}")
    try:
        corpus = load_corpus(text, CONTEXT)
        out.mkdir(parents=True, exist_ok=True)
    except TextError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot make the folder {out}: {error.strerror}")

    target = nybble.cpu.target()
    hardware = f"cpu ({target}, {nybble.cpu.threads()} threads)" if where.type == "cpu" else where
    console.print(f"nybble {nybble.__version__} on {hardware}: {steps} steps of {BATCH * CONTEXT} tokens a run")
    if bf16 is None:
        bf16 = has_fast_bf16(where.type)
        if not bf16:
            console.print("Without AVX-512 BF16, PyTorch's bf16 can be very slow, so the baseline is fp32.")

    logging.getLogger("nybble").setLevel(logging.ERROR)  # or `convert` lists the embedding and the head every run
    results = [train(name, corpus, steps, seed, where, bf16) for name in ("bf16" if bf16 else "fp32", *names)]
    console.print(table(results))
    save_plot(results, out / "loss.png")
    console.print(f"Loss curves: {out / 'loss.png'}")


if __name__ == "__main__":
    typer.run(main)
