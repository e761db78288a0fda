"""The distributed example trains as one process does, whichever way the ranks share the work; and the page runs."""

import re
import sys
from pathlib import Path

import pytest
import ranks
import shared_layers  # noqa: F401  # keeps Gloo on loopback

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[2]


def _loss(rank, size, strategy, gradients):
    sys.path.insert(0, str(ROOT / "examples"))
    import corpus
    import gpt
    import train_distributed as example

    from nybble.recipe import MXFP8BlockScaling

    example.GPT = lambda context: gpt.GPT(context, width=64, depth=1, heads=2)
    example.HELD_OUT_BATCHES = 2
    text = corpus.load_corpus(None, example.CONTEXT)
    return example.train(text, example.Strategy(strategy), MXFP8BlockScaling(), gradients, 10, 0, False)[0]


def test_every_strategy_reaches_the_same_loss():
    runs = [("ddp", None), ("ddp", "mxfp8"), ("fsdp", "mxfp8"), ("tensor", None)]
    first, *others = (ranks.run(2, _loss, *run)[0] for run in runs)

    assert first < 5.2  # from ln 256 = 5.5
    assert others == pytest.approx([first] * 3, rel=0.01)


def _page(rank, size, folder):
    blocks = re.findall(r"^```py\n(.*?)^```$", (ROOT / "docs" / "parallelism.md").read_text(), re.MULTILINE | re.DOTALL)
    namespace = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec("\n".join(blocks), namespace)
    return len(blocks), list(namespace["y"].shape)


def test_the_examples_on_the_page_run(tmp_path):
    assert ranks.run(2, _page, tmp_path) == [(4, [16, 64])] * 2
