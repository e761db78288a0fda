import copy
import io

import pytest
import torch
from gpus import one_gpu
from support import assert_same, threads

import nybble
import nybble.pytorch as te
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.optimizers import FusedAdam, FusedSGD

SHAPES = [(), (0,), (5,), (33, 7), (2, 20000)]
PEERS = {
    "adamw": (FusedAdam, torch.optim.AdamW, {}, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    "adam": (FusedAdam, torch.optim.Adam, {"adam_w_mode": False}, {"weight_decay": 0.1}),
    "sgd": (FusedSGD, torch.optim.SGD, {}, {"weight_decay": 0.1}),
    "momentum": (FusedSGD, torch.optim.SGD, {}, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": (FusedSGD, torch.optim.SGD, {}, {"momentum": 0.9, "nesterov": True}),
}


def parameters(values, dtype=None):
    return [torch.nn.Parameter(value.detach().to(dtype or value.dtype, copy=True)) for value in values]


def train(optimizer, steps=range(4), schedule=None):
    """With gradients that depend on the step alone, and that bfloat16 holds."""
    everything = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in everything:
            p.grad = torch.randn(p.shape, generator=generator, device="cpu").bfloat16().to(p.device, p.dtype)
        optimizer.step()
        if schedule:
            schedule.step()
    return [p.detach() for p in everything]


@pytest.mark.parametrize(("ours", "theirs", "own_options", "options"), PEERS.values(), ids=PEERS)
def test_groups_and_a_schedule_match_pytorch_in_float64(target, ours, theirs, own_options, options):
    values = [torch.randn(shape) for shape in SHAPES]

    def run(kind, dtype, **more):
        first, *rest = parameters(values, dtype)
        optimizer = kind([{"params": [first], "lr": 0.3}, {"params": rest}], lr=0.01, **options, **more)
        return [p.float() for p in train(optimizer, schedule=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7))]

    torch.testing.assert_close(run(ours, torch.float32, **own_options), run(theirs, torch.float64))


def test_the_options_that_pytorch_lacks_follow_their_formulas():
    p, q = parameters([torch.ones(3)] * 2)
    p.decoupled_grad, q.grad = torch.full((3,), 2.0, dtype=torch.bfloat16), torch.full((3,), 2.0)
    adam = FusedAdam([p], lr=0.1, betas=(0.5, 0.75), eps=1.0, bias_correction=False, use_decoupled_grad=True)
    sgd = FusedSGD([q], lr=0.1, momentum=0.5, weight_decay=1.0, wd_after_momentum=True, set_grad_none=False)

    for optimizer in (adam, sgd):
        optimizer.step()
        optimizer.zero_grad()

    assert [p[0].item(), q[0].item()] == pytest.approx([1 - 0.1 * 1 / (1 + 1), 1 - 0.1 * (2 + 1)])
    assert (sgd.state[q]["momentum_buffer"][0], adam.param_groups[0]["step"]) == (2, 1)
    assert p.decoupled_grad is None
    assert not q.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_master_weights_take_the_steps_of_float32(target, dtype):
    values = [torch.randn(shape).to(dtype) for shape in SHAPES[:-1]]
    optimizer = FusedAdam(narrow := parameters(values), master_weights=True)

    train(optimizer)

    for p, expected in zip(narrow, train(FusedAdam(parameters(values, torch.float32))), strict=True):
        assert_same(optimizer.get_unscaled_state(p, "master_param"), expected)
        assert_same(p, expected.to(dtype))


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("scheme", ["fp8", "mxfp4", "nvfp4_2d"])
def test_a_quantized_weight_is_rewritten_from_its_master_copy(scheme, master_weights):
    weight = torch.nn.Parameter(te.QuantizedTensor.from_values(torch.randn(20, 40).bfloat16(), scheme))
    start = weight.dequantize(dtype=torch.float32 if master_weights else None)

    train(FusedAdam([weight], lr=0.01, master_weights=master_weights))

    [expected] = train(FusedAdam(parameters([start]), lr=0.01))
    assert_same(weight.dequantize(dtype=torch.float32), nybble.quantize(expected, scheme).dequantize())
    assert (weight.master is None) == master_weights


@pytest.mark.parametrize("options", [{"master_weights": True}, {"exp_avg_dtype": torch.bfloat16}])
def test_a_loaded_or_copied_optimizer_resumes_exactly(options):
    optimizer = FusedAdam(parameters([torch.randn(9, 5).bfloat16(), torch.randn(7)]), **options)
    resumed = FusedAdam(parameters(train(optimizer, range(3))), lr=5.0, **options)
    torch.save(optimizer.state_dict(), file := io.BytesIO())

    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    others = [resumed, copy.deepcopy(optimizer)]

    expected = train(optimizer, range(3, 6))
    for other in others:
        torch.testing.assert_close(train(other, range(3, 6)), expected, rtol=0, atol=0)
        torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.cpu_only
def test_strides_and_threads_change_no_bit():
    values = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(300, 400).T]
    strided = [*parameters(values), torch.nn.Parameter(torch.randn(6, 9)[:, 1::2])]
    plain = parameters([p.contiguous() for p in strided])

    with threads(3):
        actual = train(FusedAdam(strided))
    with threads(1):
        expected = train(FusedAdam(plain))

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "unscales"), [(torch.float16, False), (torch.float32, False), (torch.float32, True)])
def test_a_grad_scaler_is_undone_and_an_overflow_skips_the_step(dtype, unscales):
    p, expected = parameters([torch.ones(8, dtype=dtype)] * 2)
    optimizer, peer = (FusedAdam([q], lr=0.1, eps=1.0, master_weights=True) for q in (p, expected))
    scaler = torch.amp.GradScaler(p.device.type, init_scale=256.0)

    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(p.float().sum() * factor).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    for factor in (1.0, 2.0):
        expected.grad = torch.full_like(p, factor)
        peer.step()

    assert_same(p, expected)
    assert scaler.get_scale() == 128


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
def test_a_step_is_seen_by_a_cached_weight_and_by_autograd(kind):
    layer, x = te.Linear(32, 32), torch.randn(4, 32)
    stale = layer.weight.square().sum()
    with te.autocast():
        layer(x, is_first_microbatch=True).sum().backward()
        assert kind(layer.parameters(), lr=0.1).step(lambda: 7) == 7

        assert_same(layer(x, is_first_microbatch=False), layer(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@one_gpu
@pytest.mark.parametrize("name", ["adam", "sgd", "nesterov"])
def test_a_gpu_gives_the_bits_of_the_cpu(gpu, name):
    kind, _, own_options, options = PEERS[name]
    options = options | own_options | ({"master_weights": True} if kind is FusedAdam else {})
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    values = [torch.randn(9001 if i % 30 == 0 else i + 1).to(dtypes[i % 3]) for i in range(70)]
    values[3][1] = torch.nan

    def run(values):
        misaligned = [torch.nn.Parameter(value.clone()[i % 2 :]) for i, value in enumerate(values)]
        return train(kind(misaligned, lr=0.1, **options), range(2))

    for pair in zip(gpu.run(run, values), run(values), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"capturable": True},
        {"store_param_remainders": True},
        {"master_weight_dtype": torch.float16},
        {"exp_avg_dtype": torch.uint8},
        {"lr": -1.0},
        {"betas": (0.9, 1.0)},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        FusedAdam(parameters([torch.ones(1)]), **options)


def test_a_refused_step_or_state_changes_nothing():
    good, bad = parameters([torch.ones(4), torch.ones(4).double()])
    optimizer = FusedAdam([good, bad])

    with pytest.raises(ArgumentTypeError, match="float64"):
        train(optimizer)
    with pytest.raises(ArgumentError, match="grad_scaler"):
        optimizer.step(grad_scaler=object())
    with pytest.raises(ShapeError, match="exp_avg"):
        FusedAdam(parameters([torch.ones(3)] * 2)).load_state_dict(optimizer.state_dict())
    bad.grad, good.grad = None, good.grad.to_sparse()
    with pytest.raises(ArgumentTypeError, match="sparse"):
        optimizer.step()

    assert good.tolist() == [1] * 4
    assert "step" not in optimizer.param_groups[0]
