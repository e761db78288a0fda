"""A whole Hugging Face Llama after `te.convert`, forward and backward, over the same model in bfloat16."""

import argparse
import contextlib
import copy
import functools
import logging
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from timing import keep_freed_memory, race, report

import nybble.pytorch as te
from nybble import recipe

RECIPES = {
    "fp8": recipe.Float8CurrentScaling(),
    "fp8_block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
    "mxfp4": recipe.MXFP4BlockScaling(),
}


def step(model: torch.nn.Module, tokens: torch.Tensor, chosen: recipe.Recipe | None) -> None:
    model.zero_grad()
    with te.autocast(recipe=chosen) if chosen else contextlib.nullcontext():
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()


def draw(speeds: dict[str, float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 0.9 + 0.3 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = ["#999999" if name == "bfloat16" else "#1f77b4" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="{:.2f}x", padding=3)
    axes.set(title=title, xlabel="speed over bfloat16, forward and backward")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    for name, default in {"layers": 12, "vocabulary": 32000, "batch": 4, "length": 512, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--head", action="store_true", help="quantize the output head too")
    parser.add_argument("--free", action="store_true", help="let glibc return large blocks, as it does by default")
    parser.add_argument("--plot", type=Path, help="draw the speeds")
    options = parser.parse_args()
    if not options.free:
        keep_freed_memory()
    logging.getLogger("nybble").setLevel(logging.ERROR)

    config = transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
    )
    plain = transformers.LlamaForCausalLM(config).bfloat16()
    converted = te.convert(copy.deepcopy(plain), include=["lm_head"] if options.head else [])
    tokens = torch.randint(options.vocabulary, (options.batch, options.length))
    times = race(
        {"bfloat16": functools.partial(step, plain, tokens, None)}
        | {name: functools.partial(step, converted, tokens, RECIPES[name]) for name in options.recipes},
        seconds=1e-3,
        rounds=options.rounds,
    )
    title = f"Llama, {options.layers} layers, {tokens.numel()} tokens"
    speeds = {name: times["bfloat16"] / time for name, time in times.items()}
    rows = [[name, f"{tokens.numel() / time:.0f}", f"{speeds[name]:.2f}x"] for name, time in times.items()]
    report(title, ["", "Tokens a second", "Over bfloat16"], rows)
    if options.plot:
        draw(speeds, f"{title}, on {torch.get_num_threads()} CPU cores", options.plot)


if __name__ == "__main__":
    main()
