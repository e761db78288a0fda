"""A model of a training step on many ranks: `python benchmarks/step_model.py` prints it for 8 to 1024 GPUs.

No GPU has run it. `benchmarks/parallel.py` checks its bytes and its times on two CPU ranks.
"""

from typing import Annotated, NamedTuple

import typer
from timing import report

BYTES = {None: 2, "fp8": 1, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
"""For each element. None is bfloat16."""

WEIGHT_BYTES = BYTES | {"nvfp4": 1 / 2 + 1 / 256}


class Blocks(NamedTuple):
    """A stack of GPT blocks with an MLP four times as wide, and the tokens that each replica takes in a step."""

    width: int
    depth: int
    tokens: int

    @property
    def parameters(self) -> int:
        return 12 * self.width**2 * self.depth


class Traffic(NamedTuple):
    """What one rank sends in a step."""

    nbytes: float
    collectives: int


class Link(NamedTuple):
    bytes_per_second: float
    seconds_per_collective: float

    def seconds(self, traffic: Traffic) -> float:
        return traffic.nbytes / self.bytes_per_second + traffic.collectives * self.seconds_per_collective


def _share(elements: float, ranks: int) -> float:
    """What a rank sends of them in an all-gather or a reduce-scatter."""
    return elements * (ranks - 1) / ranks


def ddp(model: Blocks, ranks: int, gradients: str | None) -> Traffic:
    return Traffic(2 * _share(model.parameters, ranks) * BYTES[gradients], 2)


def fsdp(
    model: Blocks, ranks: int, weights: str | None, gradients: str | None, split: int = 1, scatter_cost: int = 1
) -> Traffic:
    """Each block is gathered in both passes. Tensor parallelism has `split` it first.

    `scatter_cost` is 2 for Gloo, whose reduce-scatter is an all-reduce.
    """
    scattered = BYTES[gradients] * (scatter_cost if gradients is None else 1)
    return Traffic(_share(model.parameters / split, ranks) * (2 * WEIGHT_BYTES[weights] + scattered), 3 * model.depth)


def sequence(model: Blocks, ranks: int, recipe: str | None) -> Traffic:
    """Attention and the MLP each gather their input twice and their gradient, and scatter two bfloat16 sums.

    Under block scales the gradient crosses twice, by rows and by columns. Tensor-wide scales take a collective in each
    pass of each product.
    """
    gathers = 3 if recipe in (None, "fp8") else 4
    amaxes = 4 if recipe in ("fp8", "nvfp4") else 0
    per_element = gathers * BYTES[recipe] + 2 * BYTES[None]
    nbytes = 2 * model.depth * _share(model.tokens * model.width, ranks) * per_element
    return Traffic(nbytes, 2 * model.depth * (gathers + 2 + amaxes))


def step_seconds(compute: float, *wires: float) -> tuple[float, float]:
    """If all communication hides behind the computation, and if none does."""
    return max(compute, *wires), compute + sum(wires)


def main(
    width: int = 8192,
    depth: int = 32,
    tokens: Annotated[int, typer.Option(help="For each host of 8 GPUs.")] = 8192,
    teraflops: Annotated[float, typer.Option(help="That a GPU sustains over a whole step.")] = 600,
    inside: Annotated[float, typer.Option(help="GB/s that a GPU sends within a host.")] = 350,
    between: Annotated[float, typer.Option(help="GB/s that a GPU sends to other hosts.")] = 45,
    latency: Annotated[float, typer.Option(help="Microseconds for each collective, and each doubling of ranks.")] = 10,
) -> None:
    """Sequence parallelism within each host of 8 GPUs, and FSDP2 across hosts. The defaults are assumptions."""
    model = Blocks(width, depth, tokens)
    compute = 6 * model.parameters * tokens / 8 / (teraflops * 1e12)
    wires = {"bf16": (None, None), "fp8, with mxfp8 gradients": ("fp8", "mxfp8"), "nvfp4": ("nvfp4", "nvfp4")}
    rows = []
    for hosts in (1, 2, 8, 32, 128):
        cells = []
        for operands, gradients in wires.values():
            within = Link(inside * 1e9, 3 * latency * 1e-6).seconds(sequence(model, 8, operands))
            network = Link(between * 1e9, (hosts.bit_length() - 1) * latency * 1e-6)
            across = network.seconds(fsdp(model, hosts, operands, gradients, split=8))
            cells.append(" to ".join(f"{1000 * bound:.0f}" for bound in step_seconds(compute, within, across)))
        rows.append([str(8 * hosts), *cells])
    title = f"Modelled ms a step, of which {1000 * compute:.0f} compute"
    report(title, ["GPUs", *wires], rows)


if __name__ == "__main__":
    typer.run(main)
