"""How far the cost model's choice is behind the tuner's best, on 100 products of real models.

The model was fitted to random shapes, and to none of these. Each pair is timed afresh after tuning, so that the
luck of the winner does not count. Pass FIRST and LAST to run a slice.
"""

import itertools
import math
import random
import statistics
import sys

from timing import report

from nybble import tuning
from nybble.cli.problems import label

# Hidden size, the width of the MLP, and that of the fused queries, keys and values.
MODELS = {
    "GPT-2": (768, 3072, 2304),
    "GPT-2 medium": (1024, 4096, 3072),
    "Whisper tiny": (384, 1536, 1152),
    "SmolLM2-135M": (576, 1536, 960),
    "Qwen2.5-0.5B": (896, 4864, 1152),
    "TinyLlama": (2048, 5632, 2560),
    "Llama-3.2-1B": (2048, 8192, 3072),
    "Qwen3-30B-A3B": (2048, 768, 5120),
    "gpt-oss-20b": (2880, 2880, 5120),
    "Llama-3-8B": (4096, 14336, 6144),
}
TOKENS = [1, 4, 12, 32, 77, 128, 197, 512, 1500]
TYPES = [
    ("bfloat16", "bfloat16"),
    ("float32", "float32"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("bfloat16", "nvfp4"),
]


def problems() -> list[tuning.Problem]:
    found = []
    for (hidden, mlp, qkv), tokens, (a, b) in itertools.product(MODELS.values(), TOKENS, TYPES):
        types = {f"{x}_{'dtype' if 'float' in kind else 'scheme'}": kind for x, kind in (("a", a), ("b", b))}
        types["out_dtype"] = "float32" if a == "float32" else "bfloat16"
        for inputs, outputs in ((hidden, mlp), (mlp, hidden), (hidden, qkv)):
            found.append({"m": tokens, "k": inputs, "n": outputs, "b_transposed": True} | types)
            if a == b and tokens >= 32:  # the two products of the backward pass
                found.append({"m": tokens, "k": outputs, "n": inputs} | types)
                found.append({"m": outputs, "k": tokens, "n": inputs, "a_transposed": True} | types)
    quick = [problem for problem in found if math.prod(problem[x] for x in "mnk") < 5e9]
    return random.Random(1).sample(quick, 100)


def main() -> None:
    results = []
    for problem in problems()[slice(*map(int, sys.argv[1:]), None) if sys.argv[1:] else slice(None)]:
        tuned = tuning.tune(problem, seconds=0.01)
        pair = [tuned.timings[0].solution, tuned.best.solution]
        untuned, best = tuning.bench(problem, pair, seconds=0.03).timings if pair[0] != pair[1] else [tuned.best] * 2
        results.append((max(untuned.seconds / best.seconds, 1), label(problem), *pair))
    worst = [[f"{ratio - 1:.0%}", *rest] for ratio, *rest in sorted(results, reverse=True)[:5]]
    mean = statistics.geometric_mean(ratio for ratio, *_ in results)
    report(
        f"Behind the tuned best by {mean - 1:.1%} in geometric mean; the worst",
        ["", "Problem", "Model", "Tuned"],
        worst,
    )


if __name__ == "__main__":
    main()
