"""Tunes common products on this machine, and rewrites its lines of the records that ship with nybble.

Only a solution that beats the cost model twice, by 5%, is kept.
"""

import itertools
import json
import tempfile
from pathlib import Path

from nybble import tuning

SHIPPED = Path(__file__).parents[1] / "src" / "ops" / "gemm" / "shipped_records.jsonl"
SQUARES = [(side,) * 3 for side in (128, 256, 384, 512, 768, 1024)]
LAYERS = [(m, k, n) for m in (16, 128) for k, n in ((1024, 1024), (1024, 4096), (4096, 1024))]


def is_clear_gain(problem: tuning.Problem, untuned: str, best: str) -> bool:
    first, second = tuning.bench(problem, [untuned, best], seconds=0.1).timings
    return first.seconds > 1.05 * second.seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder) / "records"
        made.touch()
        for (m, k, n), dtype, transposed in itertools.product(SQUARES + LAYERS, ("bfloat16", "float32"), (False, True)):
            problem = {"m": m, "k": k, "n": n, "b_transposed": transposed}
            result = tuning.tune(problem | {f"{x}_dtype": dtype for x in ("a", "b", "out")}, seconds=0.01)
            untuned, best = result.timings[0], result.best
            if untuned.seconds > 1.05 * best.seconds and is_clear_gain(result.problem, untuned.solution, best.solution):
                tuning.save(made, tuning.Record(result.problem, best.solution, best.seconds))
        lines = made.read_text().splitlines(keepends=True)
    here = {json.loads(line)["device"] for line in lines}
    others = [line for line in SHIPPED.read_text().splitlines(keepends=True) if json.loads(line)["device"] not in here]
    SHIPPED.write_text("".join(others + lines))
    print(f"{len(lines)} records")


if __name__ == "__main__":
    main()
