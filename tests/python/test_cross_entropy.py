import pytest
import torch
import torch.nn.functional as F
from gpus import one_gpu
from support import DTYPES, assert_same, default_device, threads

import nybble.pytorch as te
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError


def problem(batch, tokens, classes, dtype=torch.float32):
    target = torch.randint(classes, (batch, tokens))
    target[:, 1:2] = -100
    return (4 * torch.randn(batch, tokens, classes) + 50).to(dtype), target


def plain(logits, target, label_smoothing=0.0):
    flat = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none", label_smoothing=label_smoothing)
    return flat.view(target.shape)


def with_gradient(logits, target, smoothing=0.0, function=te.parallel_cross_entropy):
    logits = logits.detach().requires_grad_()
    losses = function(logits, target, smoothing)
    grad = torch.arange(losses.numel(), device=losses.device).view(losses.shape) % 3 - 0.5
    return losses, torch.autograd.grad(losses, logits, grad.to(losses.dtype))[0]


def assert_matches_float64(results, logits, target, smoothing):
    for got, wanted in zip(results, with_gradient(logits.double(), target, smoothing, plain), strict=True):
        tolerance = max(torch.finfo(got.dtype).eps, 1e-5)
        torch.testing.assert_close(got, wanted.to(got.dtype), rtol=tolerance, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_losses_and_gradients_match_float64_and_the_input_survives(target, dtype, smoothing):
    for shape in [(2, 0, 5), (1, 1, 1), (2, 3, 7), (3, 4, 128), (1, 5, 5003)]:
        logits, classes = problem(*shape, dtype)
        before = logits.clone()

        losses, grad = results = with_gradient(logits, classes, smoothing)

        assert (losses.dtype, grad.dtype) == (torch.float32, dtype)
        assert_matches_float64(results, logits, classes, smoothing)
        assert_same(logits, before)


def extreme_problem():
    logits, classes = torch.randn(1, 6, 300), torch.full((1, 6), 290)
    logits[0, 0, :280] = logits[0, 1, 290] = logits[0, 2] = -torch.inf
    logits[0, 3, 299], logits[0, 4, 5], logits[0, 5, 7] = torch.nan, torch.inf, 3e38
    return logits, classes, 0.0


def test_masked_and_non_finite_logits_give_what_pytorch_gives(target):
    extreme = extreme_problem()
    assert_matches_float64(with_gradient(*extreme), *extreme)


def check_the_mean():
    def ours(logits, target, smoothing):
        return te.parallel_cross_entropy(logits, target.int(), smoothing, reduce_loss=True, ignore_idx=0)

    def theirs(logits, target, smoothing):
        return F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=0, label_smoothing=smoothing)

    logits, classes = problem(2, 140, 11)
    inputs = logits, classes.clamp_min(0), 0.1
    torch.testing.assert_close(with_gradient(*inputs, ours), with_gradient(*inputs, theirs))
    for tokens in (0, 2):
        assert not any(t.any() for t in with_gradient(logits[:, :tokens], 0 * classes[:, :tokens], 0.1, ours))


def test_the_mean_counts_only_tokens_that_are_not_ignored():
    check_the_mean()


@one_gpu
def test_a_gpu_takes_the_same_mean(gpu):
    with gpu.active(), default_device(gpu.device):
        check_the_mean()


def test_views_give_the_bits_of_their_copies():
    logits, classes = problem(3, 6, 140)
    for view in (lambda t: t[:, :-1], lambda t: t.transpose(0, 1), lambda t: t[None, :, 1:]):
        for values in (logits, logits.mT.contiguous().mT):
            expected = with_gradient(view(values).contiguous(), view(classes))
            torch.testing.assert_close(with_gradient(view(values), view(classes)), expected, rtol=0, atol=0)


@pytest.mark.cpu_only
def test_threads_and_a_gradient_that_bypasses_the_cache_change_no_bit():
    logits, classes = problem(3, 85, 50257, torch.bfloat16)

    with threads(3):
        whole = with_gradient(logits, classes, 0.1)
    with threads(1):
        first = with_gradient(logits[:1], classes[:1], 0.1)

    assert all(a[:1].equal(b) for a, b in zip(whole, first, strict=True))


@one_gpu
def test_a_gpu_matches_float64_and_turns_a_bad_target_into_nan(gpu):
    logits, classes = problem(2, 4, 4501, torch.bfloat16)
    cut = logits[:, :-1], classes[:, :-1], 0.1
    for inputs in (cut, extreme_problem()):
        assert_matches_float64(gpu.run(with_gradient, *inputs), *inputs)

    classes[0] = torch.tensor([4501, -1, 2**40, 3])
    losses, grad = gpu.run(with_gradient, logits, classes)

    assert losses[0].isnan().tolist() == grad[0].isnan().all(1).tolist() == [True, True, True, False]


@pytest.mark.cpu_only
def test_it_compiles_to_one_graph_and_runs_on_meta():
    def mean(logits, classes, smoothing):
        return te.parallel_cross_entropy(logits, classes, smoothing, reduce_loss=True)

    compiled = torch.compile(mean, fullgraph=True, backend="aot_eager")
    for tokens in (3, 5):
        inputs = *problem(2, tokens, 9), 0.1
        torch.testing.assert_close(with_gradient(*inputs, compiled), with_gradient(*inputs, mean))
    assert with_gradient(inputs[0].to("meta"), inputs[1].to("meta"))[1].shape == (2, 5, 9)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([[0, 5]])}, ArgumentError, "a target is 5, expected 0 to 4"),
        ({"target": torch.tensor([[-1, 0]])}, ArgumentError, "a target is -1"),
        ({"target": torch.tensor([[0], [0]])}, ShapeError, "target has shape"),
        ({"target": torch.zeros(1, 2)}, ArgumentTypeError, "target is torch.float32"),
        ({"inp": torch.zeros(1, 2, 0)}, ShapeError, "inp has shape"),
        ({"label_smoothing": 1.5}, ArgumentError, "label_smoothing is 1.5"),
        ({"dist_process_group": torch.distributed.ProcessGroup(0, 2)}, ArgumentError, "dist_process_group has no name"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        te.parallel_cross_entropy(**{"inp": torch.zeros(1, 2, 5), "target": torch.tensor([[0, 1]])} | change)
