"""A whole Hugging Face Llama after `te.convert`, forward and backward, over the same model in bfloat16."""

import argparse
import contextlib
import copy
import functools
import logging

import torch
import transformers
from timing import race, report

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    for name, default in {"layers": 12, "vocabulary": 32000, "batch": 4, "length": 512, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    logging.getLogger("nybble").setLevel(logging.ERROR)

    config = transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
    )
    plain = transformers.LlamaForCausalLM(config).bfloat16()
    converted = te.convert(copy.deepcopy(plain))
    tokens = torch.randint(options.vocabulary, (options.batch, options.length))
    times = race(
        {"bfloat16": functools.partial(step, plain, tokens, None)}
        | {name: functools.partial(step, converted, tokens, RECIPES[name]) for name in options.recipes},
        seconds=1e-3,
        rounds=options.rounds,
    )
    rows = [[name, f"{tokens.numel() / time:.0f}", f"{times['bfloat16'] / time:.2f}x"] for name, time in times.items()]
    report(f"Llama, {options.layers} layers, {tokens.numel()} tokens", ["", "Tokens a second", "Over bfloat16"], rows)


if __name__ == "__main__":
    main()
