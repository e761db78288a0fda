"""`generate` on a Llama of 1.1B random parameters: packed weights against the same model in bfloat16."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from timing import race, report

import nybble
import nybble.pytorch as te

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
CASES = {  # the schemes of the weights and of the inputs
    "mxfp4": ("mxfp4", None),
    "mxfp4-mxint8": ("mxfp4", "mxint8"),
    "nvfp4": ("nvfp4", None),
    "nvfp4-w4a4": ("nvfp4", "nvfp4"),
    "fp8_row": ("fp8_row", None),
    "fp8_row-w8a8": ("fp8_row", "fp8_row"),
    "fp8_block-w8a8": ("fp8_block2d", "fp8_block"),
}


def random_model(device: str) -> Any:
    config = transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=22, **SIZES)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    values = (torch.randn(2**19, device=device) * 0.02).bfloat16()  # repeated, since drawing them all is slow
    for parameter in model.parameters():
        parameter.fill_(1) if parameter.ndim == 1 else parameter.view(-1, len(values)).copy_(values)
    return model


def packed(model: Any, weights: str, inputs: str | None) -> Any:
    """The embeddings and the output head stay in bfloat16, as in published checkpoints."""
    model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            scale = torch.tensor(0.01, device=model.device) if inputs == "nvfp4" else None
            te.pack(layer, weight=te.PackedWeight(nybble.quantize(layer.weight, weights), inputs, scale))
    return model


def generation(model: Any, prompt: torch.Tensor, tokens: int) -> Callable[[], object]:
    return lambda: model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["mxfp4", "nvfp4"], help=", ".join(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    models = {"bfloat16": random_model(options.device)}
    models |= {case: packed(models["bfloat16"], *CASES[case]) for case in options.cases}
    prompt = torch.randint(32000, (1, options.prompt), device=options.device)

    work = {name: generation(model, prompt, options.tokens) for name, model in models.items()}
    seconds = race(work, seconds=0.01, rounds=options.rounds)
    report(
        f"generate: {options.tokens} tokens after a prompt of {options.prompt}",
        ["weights", "tokens/s", "against bfloat16"],
        (
            [name, f"{options.tokens / time:.1f}", f"{seconds['bfloat16'] / time:.2f}x"]
            for name, time in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
