"""`nybble quantize`. PyTorch is imported when it runs, and transformers only if the work needs it."""

import collections
import contextlib
import re
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import nybble
from nybble.cli import common

_SCHEME_HELP = (
    "nvfp4, mxfp4, mxfp8, fp8, fp8_row, fp8_block2d or nvfp4_2d. Repeat it as PATTERN=SCHEME for the modules that a "
    "shell pattern names, or PATTERN=none to leave them. The pattern that spells out the most wins."
)


def _schemes(options: list[str]) -> dict[str, nybble.Scheme | None]:
    table: dict[str, nybble.Scheme | None] = {}
    for option in options:
        pattern, _, name = option.rpartition("=")
        if (pattern or "*") in table:
            raise nybble.ArgumentError(f"--scheme gives {pattern or 'the whole model'} two schemes")
        table[pattern or "*"] = None if name.lower() == "none" else nybble.scheme(name)
    return table


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """So that the staged folder is removed."""
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, lambda caught, _: sys.exit(128 + caught)))
        yield


def _report(summary: Any, out: Path) -> None:
    from nybble.checkpoint.export import scheme_name

    counts = collections.Counter(scheme_name(choice.weights) for choice in summary.choices.values())
    typer.echo(f"Quantized {', '.join(f'{count} layers to {name}' for name, count in counts.items())}.")
    left: dict[tuple[str, str], list[str]] = {}
    for name, why in summary.left.items():
        left.setdefault((re.sub(r"\.\d+\.", ".*.", name), why), []).append(name)
    for (pattern, why), names in left.items():
        typer.echo(f"Left {names[0] if len(names) == 1 else f'{len(names)} of {pattern}'}: {why}")
    typer.echo(f"Wrote {out}: {common.size_label(summary.bytes_written)}, from {common.size_label(summary.bytes_read)}")


def quantize(
    model: common.Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    scheme: Annotated[list[str], typer.Option("--scheme", "-s", help=_SCHEME_HELP)],
    activations: Annotated[
        bool, typer.Option("--activations", help="Round inputs too. With nvfp4, this needs --calibration.")
    ] = False,
    calibration: Annotated[Path | None, typer.Option(help="A UTF-8 text file like the model's real input.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Windows of that text.", show_default="32")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens in each window.", show_default="512")] = None,
    search: Annotated[
        bool | None, typer.Option(help="Choose each block's scale by its error.", show_default="for 4-bit weights")
    ] = None,
    gptq: Annotated[bool, typer.Option("--gptq", help="Round with GPTQ. It needs --calibration.")] = False,
    as_trained: Annotated[
        bool, typer.Option("--as-trained", help="Keep the codes of training: no search, and no shared scales.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="Where calibration runs.", show_default="cpu")] = None,
    shard_size: Annotated[
        int | None, typer.Option(min=1, help="Of each output file, in MB.", show_default="200 to 2000")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in OUT.")] = False,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Quantize a Hugging Face model, tensor by tensor, to compressed-tensors."""
    with common.plain_errors(), _unwinding_on_termination():
        table = _schemes(scheme)
        for name, value in (("samples", samples), ("length", length), ("device", device), ("gptq", gptq)):
            if value and calibration is None:
                raise nybble.ArgumentError(f"--{name} needs --calibration")
        common.require_models()
        from nybble.checkpoint import text
        from nybble.checkpoint.reader import locate
        from nybble.checkpoint.source import Source
        from nybble.checkpoint.streaming import quantize_checkpoint
        from nybble.pytorch.ptq.choice import Request

        request = Request(table, activations, search=search, gptq=gptq, as_trained=as_trained)
        content = None if calibration is None else text.read_text(calibration)
        where = common.checked_device(device or "cpu")
        folder = locate(model, code=trust_remote_code)
        source = Source(folder, runnable=content is not None, trust_remote_code=trust_remote_code)
        tokens = None
        if content is not None:
            window = text.longest_window(source.model.config, length or 512)
            tokens = text.windows_of(content, text.load_tokenizer(folder, trust_remote_code), samples or 32, window)
            typer.echo(f"Calibrating on {len(tokens)} windows of {tokens.shape[1]} tokens.")
        with common.progress_callback("Quantizing") as progress:
            summary = quantize_checkpoint(
                *(source, out, request),
                calibration=tokens,
                device=where,
                overwrite=overwrite,
                shard_bytes=shard_size and shard_size * 10**6,
                progress=progress,
            )
    _report(summary, out)
