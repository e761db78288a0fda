"""Long runs and huge tensors: `pytest -m slow`. They need 12 GB of memory."""

import ctypes
import gc
import itertools
import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint

import nybble
import nybble.pytorch as te
from nybble import fused, recipe

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]


class MallocInfo(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def holdings():
    """Python's objects, the bytes that malloc has given out, the bytes that are resident, and open files."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    sizes = mallinfo().sizes
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return torch.tensor(
        [sys.getallocatedblocks(), sizes[4] + sizes[7], resident, len([*Path("/proc/self/fd").iterdir()])]
    )


def training_steps(chosen, stores_quantized):
    """With recompute, experts, new token counts, and passes that no backward follows."""
    with te.quantized_model_init(stores_quantized, chosen):
        block = te.TransformerLayer(32, 64, 2, fuse_qkv_params=True, device="cpu")
        experts = te.GroupedLinear(2, 32, 32, device="cpu")
    converted = te.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)))
    parameters = [*block.parameters(), *experts.parameters(), *converted.parameters()]
    optimizer = te.optimizers.FusedAdam(parameters, lr=1e-4, master_weights=stores_quantized)
    for step in itertools.count():
        x = torch.randn(1 + step % 20, 1, 32)
        with te.autocast(recipe=chosen):
            hidden = experts(block(x, is_first_microbatch=True).flatten(0, 1), [len(x) // 2, len(x) - len(x) // 2])
            logits = torch.utils.checkpoint.checkpoint(converted, hidden, use_reentrant=False)
            if step % 5 == 0:
                experts(x[0], [0, 1])
        loss = te.parallel_cross_entropy(logits[None], torch.arange(len(x))[None], reduce_loss=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc")
@pytest.mark.parametrize(
    ("chosen", "stores_quantized"), [(recipe.DelayedScaling(), False), (recipe.NVFP4BlockScaling(), True)]
)
def test_10000_training_steps_leak_nothing(chosen, stores_quantized):
    steps = training_steps(chosen, stores_quantized)
    first = sum(itertools.islice(steps, 2000)) / 2000  # fills the log of calls that recompute keeps
    before = holdings()

    last = sum(itertools.islice(steps, 8000)) / 8000

    objects, allocated, resident, files = (holdings() - before).tolist()
    print(objects, allocated, resident, files)
    assert last < first
    assert (objects < 800, allocated < 8 * 8000, resident < 4 * 2**20, files) == (True, True, True, 0)


# A band is repeated, so each result must repeat too. No wrapped index lands on an equal value: 2^31 is no whole band.
ROWS, COLUMNS, BANDS = 384, 5632, 1000


@pytest.fixture(scope="module")
def band():
    return torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def huge(band):
    assert band.numel() * (BANDS - 1) > 2**31
    return band.repeat(BANDS, 1)


def assert_repeats(whole, part):
    part = part.flatten().view(torch.uint8)
    assert whole.nbytes == BANDS * part.nbytes
    assert all(each.equal(part) for each in whole.view(BANDS, -1).view(torch.uint8))


def assert_quantized_repeats(whole, part):
    assert_repeats(whole.data, part.data)
    assert_repeats(
        whole.scales.expand(BANDS, 1).contiguous() if part.scales.numel() == 1 else whole.scales, part.scales
    )


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "fp8_block2d", "mxfp8", "mxfp4", "nvfp4"])
def test_over_2_to_the_31_elements_are_quantized_decoded_and_multiplied(huge, band, scheme):
    (q, by_columns), small = nybble.quantize_both(huge, scheme), nybble.quantize_both(band, scheme)

    assert_quantized_repeats(q, small[0])
    assert_repeats(by_columns.data, small[1].data)
    del by_columns
    assert_repeats(q.dequantize("bfloat16"), small[0].dequantize("bfloat16"))
    for tokens in (band[:1], band[:9]):
        assert_repeats(nybble.linear(tokens, q).T.contiguous(), nybble.linear(tokens, small[0]).T)


def test_over_2_to_the_31_elements_in_one_row(huge, band):
    assert_quantized_repeats(nybble.quantize(huge.flatten(), "nvfp4"), nybble.quantize(band.flatten(), "nvfp4"))
    assert_repeats(nybble.encode(huge.flatten(), "e4m3"), nybble.encode(band, "e4m3"))
    huge[-1, -1], last = 77, huge[-1, -1].item()
    amax, huge[-1, -1] = nybble.amax(huge.flatten()).item(), last
    assert amax == 77


def test_over_2_to_the_31_elements_are_fused_and_transposed(huge, band):
    for call in (lambda x: fused.norm(x, request="mxfp8")[0], lambda x: fused.activation(x, "relu", "mxfp8")):
        assert_quantized_repeats(q := call(huge).rowwise, small := call(band).rowwise)
    assert q.T.data[-3:].equal(small.T.data[-3:].repeat(1, BANDS))


def test_over_2_to_the_31_elements_in_a_plain_operand_or_a_result(huge, band):
    assert_repeats(nybble.linear(huge, band[:16]), nybble.linear(band, band[:16]))
    w = torch.randn(COLUMNS, 16, dtype=torch.bfloat16)
    assert_repeats(nybble.linear(huge[:, :16], w), nybble.linear(band[:, :16], w))
