"""`nybble eval`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

import nybble
from nybble.cli import common

_PROMPT = 16
_LINES = {
    "tokens": "Tokens predicted: {}",
    "perplexity": "Perplexity: {:.3f}",
    "original_perplexity": "Perplexity of the original: {:.3f}",
    "kl_divergence": "KL divergence from the original: {:.5f}",
    "top1_agreement": "Same top token: {:.1%}",
    "prompt_tokens_per_second": "Reading: {:.0f} tokens/s",
    "generated_tokens_per_second": "Generating: {:.1f} tokens/s",
}


def _load(name: str, device: Any, **options: Any) -> Any:
    import nybble.pytorch as te

    model = te.from_pretrained(name, **options).to(device).eval()
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise nybble.ArgumentError(f"{name} is a {type(model).__name__}, expected a causal language model")
    return model


def evaluate(
    model: common.Model,
    original: common.Original = None,
    text: Annotated[
        Path | None, typer.Option(help="A UTF-8 file to predict.", show_default="Python's language reference")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Windows of the text.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each window.")] = 512,
    generate: Annotated[int, typer.Option(min=0, help="Tokens to generate, for their speed.")] = 32,
    activations: Annotated[bool, typer.Option(help="Round inputs if the checkpoint says so.")] = True,
    inputs: Annotated[
        str | None, typer.Option(metavar="SCHEME", help="Round inputs to this scheme instead, such as mxint8.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    as_json: common.AsJson = False,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Measure a language model's perplexity, its KL divergence from the original, and its tokens a second."""
    with common.plain_errors():
        if inputs is not None and not activations:
            raise nybble.ArgumentError("--inputs rounds the inputs, and --no-activations forbids that")
        common.require_models()
        from nybble.checkpoint import evaluation
        from nybble.checkpoint import text as texts
        from nybble.checkpoint.reader import locate

        content = texts.reference_manual() if text is None else texts.read_text(text)
        where = common.checked_device(device)
        tokenizer = texts.load_tokenizer(locate(model, code=trust_remote_code), trust_remote_code)
        own = _load(
            model, where, activations=activations if inputs is None else inputs, trust_remote_code=trust_remote_code
        )
        exact = None if original is None else _load(original, where, trust_remote_code=trust_remote_code)
        windows = texts.windows_of(content, tokenizer, samples, texts.longest_window(own.config, length))
        reference = None if exact is None else lambda index: evaluation.logits_of(exact, windows[index])
        with common.progress_callback("Predicting") as progress:
            results = dataclasses.asdict(evaluation.score(own, windows, reference, progress))
        steps = texts.longest_window(own.config, _PROMPT + 1 + generate) - _PROMPT - 1
        speed = evaluation.generation_speed(own, windows[0, :_PROMPT], steps) if steps > 0 else None
        results["generated_tokens_per_second"] = speed
    if as_json:
        common.print_json(results)
    else:
        typer.echo("\n".join(line.format(results[key]) for key, line in _LINES.items() if results[key] is not None))
