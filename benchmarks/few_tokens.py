"""`nybble.linear(x, q)` for bfloat16 or mxint8 tokens and packed weights, against ggml and reading the bytes."""

import functools
import sys
from collections.abc import Sequence

import ggml
import torch
from timing import label, race, report

import nybble

OUT_OF_CACHE = 256 << 20


def multiply_each(x: torch.Tensor, weights: Sequence[nybble.QuantizedTensor], rounded: bool = False) -> None:
    for q in weights:
        nybble.linear(nybble.quantize(x, "mxint8") if rounded else x, q)


def measure(scheme: str, shape: tuple[int, int], token_counts: Sequence[int], cached: bool) -> list[list[str]]:
    w = torch.randn(shape)
    q = nybble.quantize(w, scheme)
    copies = 1 if cached else OUT_OF_CACHE // q.nbytes + 1
    ours = [nybble.quantize(w, scheme) for _ in range(copies)] * (16 if cached else 1)
    forms = {"mxfp4": (False, True), "nvfp4": (False,)}.get(scheme, ())
    theirs = [ggml.weights(w, scheme, copies, repacked) * (16 if cached else 1) for repacked in forms]
    same_bytes = nybble.quantize(torch.zeros(1, copies * q.nbytes // 64 * 64), "fp8").data.view(torch.float32)
    rows = []
    for tokens in token_counts:
        x, used = torch.randn(tokens, shape[1]).bfloat16(), len(ours) if tokens < 100 else 2
        times = race(
            {"nybble": functools.partial(multiply_each, x, ours[:used]), "read": lambda: nybble.amax(same_bytes)}
            | ({"int8": functools.partial(multiply_each, x, ours[:used], True)} if forms else {})
            | {f"ggml {i}": ggml.product(x, matrices[:used]) for i, matrices in enumerate(theirs)},
            seconds=0.1,
            rounds=5,
        )
        ours_seconds, read_seconds = times.pop("nybble"), times.pop("read")
        int8_seconds = times.pop("int8", None)
        rate = used * w.numel() / ours_seconds / 1e9
        rows.append(
            [
                scheme,
                label(shape) + (", in cache" if cached else ""),
                str(tokens),
                f"{rate:.0f} G weights/s" if tokens == 1 else f"{2 * tokens * rate:.0f} GFLOP/s",
                f"{read_seconds / ours_seconds:.0%}" if tokens == 1 and not cached else "",
                f"{min(times.values()) / ours_seconds:.2f}x" if times else "",
                f"{2 * tokens * rate * ours_seconds / int8_seconds:.0f} GFLOP/s" if int8_seconds else "",
                f"{min(times.values()) / int8_seconds:.2f}x" if int8_seconds else "",
            ]
        )
    return rows


def main() -> None:
    rows = []
    for scheme in sys.argv[1:] or ["mxfp4", "nvfp4", "fp8_row", "fp8_block2d", "mxfp8"]:
        rows += measure(scheme, (4096, 4096), (1, 4, 16, 64, 512) if "fp4" in scheme else (1,), cached=False)
        rows += measure(scheme, (5632, 2048), (1,), cached=False)
        for shape in [(4096, 4096), (512, 4096)] if "fp4" in scheme else []:
            rows += measure(scheme, shape, (1,), cached=True)
    columns = ["", "", "Tokens", "nybble", "Of reading the bytes", "Over ggml", "With mxint8 tokens", "Over ggml"]
    report("Packed weights, N x K", columns, rows)


if __name__ == "__main__":
    main()
