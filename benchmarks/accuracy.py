"""Perplexity and KL divergence of real models, by scheme and method.

The text is Python's language reference, by the Python Software Foundation, as `pydoc_data.topics` has it. Its first
half calibrates, and its second half is predicted. Models run in bfloat16, which is also what they are compared with.
"""

import copy
import logging
import platform
import re
from typing import Annotated, Any

import torch
import transformers
import typer
from timing import report

import nybble.pytorch as te
from nybble.checkpoint import evaluation, text

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
METHODS: dict[str, dict[str, Any]] = {
    "nearest": {"search": False},
    "search": {"search": True},
    "search, calibrated": {"calibration": True},
    "GPTQ": {"calibration": True, "gptq": True},
    "search, activations too": {"activations": True},
    "calibrated, activations too": {"calibration": True, "activations": True},
    "GPTQ, activations too": {"calibration": True, "gptq": True, "activations": True},
    "nearest, activations too": {"search": False, "activations": True},
    "search, inputs in mxint8": {"activations": "mxint8"},
}
WEIGHTS_ONLY = list(METHODS)[:4]
ROWS = [
    *((scheme, "nearest") for scheme in ("fp8", "fp8_row", "fp8_block2d", "mxfp8")),
    ("fp8_row", "nearest, activations too"),
    *(("nvfp4", method) for method in (*WEIGHTS_ONLY, "calibrated, activations too", "GPTQ, activations too")),
    *(("mxfp4", method) for method in (*WEIGHTS_ONLY, "search, activations too")),
    *((scheme, "search, inputs in mxint8") for scheme in ("nvfp4", "mxfp4")),
]


def column(name: str, rows: list[tuple[str, str]], samples: int, calibration_samples: int, length: int) -> list[str]:
    content, tokenizer = text.reference_manual(), transformers.AutoTokenizer.from_pretrained(name)
    seen = text.windows_of(content[: len(content) // 2], tokenizer, calibration_samples, length)
    unseen = text.windows_of(content[len(content) // 2 :], tokenizer, samples, length)
    original = te.from_pretrained(name, dtype=torch.bfloat16)
    logits = [evaluation.logits_of(original, window) for window in unseen]
    cells = []
    for scheme, method in rows:
        options = METHODS[method] | ({"calibration": seen} if "calibration" in METHODS[method] else {})
        model = te.quantize_weights(copy.deepcopy(original), scheme, **options)
        scores = evaluation.score(model, unseen, logits.__getitem__)
        cells.append(f"{scores.perplexity:.2f} ({scores.kl_divergence:.3f})")
        typer.echo(f"{name}, {scheme}, {method}: {cells[-1]}", err=True)
    return [f"{scores.original_perplexity:.2f}", *cells]


def main(
    models: Annotated[list[str] | None, typer.Argument(show_default=", ".join(MODELS))] = None,
    samples: Annotated[int, typer.Option(help="Windows to predict.")] = 8,
    calibration_samples: int = 16,
    length: Annotated[int, typer.Option(help="Tokens in a window.")] = 256,
    methods: Annotated[str, typer.Option(help="A regular expression that picks rows.")] = "",
) -> None:
    logging.getLogger("nybble").setLevel(logging.ERROR)
    models = models or MODELS
    chosen = [row for row in ROWS if re.search(methods, row[1])]
    columns = [column(name, chosen, samples, calibration_samples, length) for name in models]
    rows = [[*label, *cells] for label, *cells in zip([("bfloat16", ""), *chosen], *columns, strict=True)]
    title = f"Perplexity (KL divergence) on {samples * (length - 1)} tokens of Python {platform.python_version()}"
    report(title, ["Scheme", "Method", *(name.split("/")[-1] for name in models)], rows)


if __name__ == "__main__":
    typer.run(main)
