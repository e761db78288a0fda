"""`te.Linear` forward and backward, quantization included, against `nn.Linear` in bfloat16."""

import torch
from timing import Work, label, race, report

import nybble.pytorch as te
from nybble.recipe import RECIPES, Recipe

SHAPES = [(2048, 768, 3072), (2048, 3072, 768), (1999, 1000, 2500), (4, 32, 32)]
BASELINE = "nn.Linear"


def step(layer: torch.nn.Module, x: torch.Tensor, grad: torch.Tensor, recipe: Recipe | None) -> Work:
    weight, bias = layer.parameters()

    def run() -> None:
        x.grad = weight.grad = bias.grad = None
        if recipe is None:
            y = layer(x)
        else:
            with te.autocast(recipe=recipe):
                y = layer(x)
        y.backward(grad)

    return run


def kept_bytes(work: Work) -> int:
    sizes = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        work()
    return sum(sizes)


def contenders(shape: tuple[int, int, int], train_input: bool = True) -> dict[str, Work]:
    m, k, n = shape
    x, grad = torch.randn(m, k).bfloat16().requires_grad_(train_input), torch.randn(m, n).bfloat16()
    return {BASELINE: step(torch.nn.Linear(k, n, dtype=torch.bfloat16), x, grad, None)} | {
        name: step(te.Linear(k, n, params_dtype=torch.bfloat16, device="cpu"), x, grad, kind())
        for name, kind in RECIPES.items()
    }


def measure(shape: tuple[int, int, int]) -> dict[str, str]:
    times = race(contenders(shape), seconds=0.8, rounds=11)
    return {name: f"{times[BASELINE] / seconds:.2f}x ({seconds * 1e3:.3g})" for name, seconds in times.items()}


def main() -> None:
    results = [measure(shape) for shape in SHAPES]
    # Without an input gradient no weight is kept, which leaves the activations alone.
    kept = {name: kept_bytes(work) for name, work in contenders(SHAPES[0], train_input=False).items()}
    report(
        "Linear forward and backward, tokens x in x out: speed over nn.Linear's in bfloat16 (ms)",
        ["", *map(label, SHAPES), "activations kept"],
        [[name, *(result[name] for result in results), f"{kept[name] / kept[BASELINE]:.3f}x"] for name in kept],
    )


if __name__ == "__main__":
    main()
