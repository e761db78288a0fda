"""Times the steps of docs/getting-started.md, at a larger size."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from timing import race, report

PAGE = Path(__file__).parents[1] / "docs" / "getting-started.md"
STEPS = {
    "The plain block": ("plain", None),
    "1. Converted, FP8": ("converted", "fp8"),
    "2. Fused, FP8": ("fused", "fp8"),
    "3. `te.TransformerLayer`, FP8": ("layer", "fp8"),
    "4. The same, MXFP4": ("layer", "mxfp4"),
}


def main() -> None:
    code = "\n".join(re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))
    page: dict[str, Any] = {}
    exec(re.sub(r"hidden, tokens = .*", "hidden, tokens = 1024, 2048", code), page)

    def error_of(block: str, recipe: str | None) -> float:
        return page["error"](page["step"](page[block], page.get(recipe)))

    def run(block: str, recipe: str | None) -> None:
        if page["step"](page[block], page.get(recipe)).is_cuda:
            torch.cuda.synchronize()

    times = race({name: functools.partial(run, *step) for name, step in STEPS.items()}, rounds=5)
    plain = times["The plain block"]
    rows = [
        [name, f"{seconds * 1e3:.0f} ms", f"{plain / seconds:.2f}x", f"{error_of(*STEPS[name]):.1%}"]
        for name, seconds in times.items()
    ]
    report("Forward and backward", ["Step", "Time", "Speed", "Error of the output"], rows)


if __name__ == "__main__":
    main()
