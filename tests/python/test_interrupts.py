"""Ctrl-C stops long work, and loses nothing. Collectives are in test_collective_failures.py."""

import contextlib
import signal

import pytest
import torch
from checkpoints import logits, tiny_model
from support import threads
from typer.testing import CliRunner

import nybble
import nybble.pytorch as te
from nybble import fitting, recipe
from nybble.checkpoint import writer
from nybble.cli import app
from nybble.pytorch.ptq import in_place

pytestmark = pytest.mark.cpu_only


@contextlib.contextmanager
def interrupted_within_a_call():
    """Only a call that runs signal handlers itself lets one see the same instruction twice."""
    places = [None]

    def handle(_, frame):
        places.append((frame, frame.f_lasti))
        if places[-1] == places[-2]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with threads(min(2, torch.get_num_threads())), pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def ones(*shape):
    """Work of many seconds with little memory."""
    return torch.ones(shape[-1]).expand(shape)


def test_many_experts():
    experts = te.GroupedLinear(2048, 1024, 1024, bias=False, device="meta", single_grouped_weight=True)
    experts.weight = torch.nn.Parameter(ones(2048, 1024, 1024))

    with interrupted_within_a_call(), torch.no_grad(), te.autocast(recipe=recipe.NVFP4BlockScaling()):
        experts(ones(2048 * 32, 1024), [32] * 2048)


def test_the_tuner():
    with interrupted_within_a_call():
        nybble.tuning.tune({"m": 64, "n": 64, "k": 64}, seconds=1, rotating_bytes=0)


def test_the_quantize_command_leaves_nothing(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "in")
    monkeypatch.setattr(writer, "write_tensors", lambda *_: signal.default_int_handler(signal.SIGINT, None))

    result = CliRunner().invoke(app, ["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "-s", "fp8"])

    assert result.exit_code == 128 + signal.SIGINT
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_quantizing_in_memory_goes_on_where_it_stopped(monkeypatch):
    model = tiny_model("llama")

    def pack_until_the_mlp(layer, **weights):
        if layer is model.model.layers[0].mlp.up_proj:
            raise KeyboardInterrupt
        te.pack(layer, **weights)

    with monkeypatch.context() as patch:
        patch.setattr(in_place, "pack", pack_until_the_mlp)
        with pytest.raises(KeyboardInterrupt):
            te.quantize_weights(model, "mxfp4")
    te.quantize_weights(model, "mxfp4")

    assert logits(model).equal(logits(te.quantize_weights(tiny_model("llama"), "mxfp4")))


@pytest.mark.parametrize("shapes", [[(16384, 8192), (8192, 16384)], [(8000, 16, 4096), (8000, 4096, 1024)]])
def test_a_product(shapes):
    a, b = (ones(*shape) for shape in shapes)

    with interrupted_within_a_call():
        nybble.matmul(a, b, out_dtype="bfloat16")

    assert nybble.matmul(ones(300, 400), ones(400, 500)).eq(400).all()


def test_gptq():
    w = ones(16384, 6144)
    like, factors = nybble.quantize(w, "mxfp4"), torch.zeros(6144, 6144)

    with interrupted_within_a_call():
        fitting.recode(w, like, factors=factors)
