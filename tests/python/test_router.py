"""The router's functions, against a loop over tokens in Python's floats."""

import math

import pytest
import torch
from conftest import chosen_gpu
from support import DTYPES, threads

from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch import router

FUNCTIONS = {
    "softmax": math.exp,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "sqrtsoftplus": lambda x: math.sqrt(math.log1p(math.exp(x))),
}


@pytest.fixture(autouse=True)
def _not_on_an_emulator(request):
    if (gpu := chosen_gpu(request.config)) and gpu.is_emulated:
        pytest.skip("a GPU takes PyTorch's topk, and an emulated one has tensors that PyTorch sees on the CPU")


def best(values, count, among=None):
    return sorted(among or range(len(values)), key=values.__getitem__, reverse=True)[:count]


def one_token(logits, topk, pre_softmax, grouped, name, bias):
    scores = [FUNCTIONS[name](x) for x in logits]
    ranks = [score + shift for score, shift in zip(scores, bias, strict=True)]
    if name == "softmax":
        ranks = scores = [score / sum(scores) for score in scores]
        ranks = ranks if pre_softmax else logits
    among = None
    if grouped:  # the best 2 of 4 groups of 3
        strengths = [sum(sorted(ranks[i : i + 3])[3 - topk // 2 :]) for i in range(0, 12, 3)]
        among = [3 * group + i for group in best(strengths, 2) for i in range(3)]
    chosen = best(ranks, topk, among)
    is_normalized = not pre_softmax if name == "softmax" else topk > 1
    total = sum(scores[i] for i in chosen) if is_normalized else 1
    return [1.5 * scores[i] / total * (i in chosen) for i in range(12)]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("pre_softmax", [False, True])
@pytest.mark.parametrize(("topk", "grouped"), [(1, False), (4, False), (4, True)])
def test_weights_and_map_match_a_loop(name, pre_softmax, topk, grouped):
    logits, bias = torch.randn(2, 9, 12), torch.randn(12) * (name != "softmax")
    groups = (4, 2) if grouped else (None, None)

    def run(x):
        given = None if name == "softmax" else bias
        return router.fused_topk_with_score_function(x, topk, pre_softmax, *groups, 1.5, name, given)

    probs, routing_map = run(logits)

    rows = [one_token(row, topk, pre_softmax, grouped, name, bias.tolist()) for row in logits.flatten(0, 1).tolist()]
    torch.testing.assert_close(probs, torch.tensor(rows).view(logits.shape))
    assert routing_map.equal(probs != 0)
    assert torch.autograd.gradcheck(lambda x: run(x)[0], logits[0, :2].double().requires_grad_())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_auxiliary_loss_matches_its_formula_and_survives_a_masked_expert(name):
    logits = torch.randn(7, 6, dtype=torch.bfloat16)
    logits[:, 2] = -torch.inf
    expected = torch.tensor([[FUNCTIONS[name](x) for x in row] for row in logits.tolist()])
    expected /= expected.sum(1, keepdim=True)

    routing_map, scores = router.fused_compute_score_for_moe_aux_loss(logits.requires_grad_(), 2, name)
    loss = router.fused_moe_aux_loss(scores, routing_map.sum(0), 7, 6, 2, 0.01)

    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(scores[routing_map].view(7, 2).sum(1), expected.topk(2).values.sum(1))
    torch.testing.assert_close(loss, expected.mean(0) @ (routing_map.sum(0) / 14) * 6 * 0.01)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()
    assert router.fused_moe_aux_loss(scores[:0], routing_map[:0].sum(0), 0, 6, 2, 0.01) == 0


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "experts", "topk"), [(0, 4, 1), (1, 1, 1), (67, 5, 5), (700, 131, 8)])
def test_the_choice_is_that_of_a_stable_sort(target, dtype, tokens, experts, topk):
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan])
    values = torch.cat([torch.randn(60), special]).to(dtype)  # few, so that there are ties
    logits = values[torch.randint(len(values), (tokens, experts))]
    order = logits.sort(descending=True, stable=True).indices
    expected = torch.zeros(tokens, experts, dtype=torch.bool).scatter_(1, order[:, :topk], True)

    for count, view in ((1, logits), (2, logits.T.contiguous().T), (2, logits.repeat_interleave(2, 1)[:, ::2])):
        with threads(count):
            probs, routing_map = router.fused_topk_with_score_function(view, topk, False, 0, 0, 0, "softmax", None)
        assert routing_map.equal(expected)
        assert probs[logits.isnan().any(1)].isnan().any(1).all()


@pytest.mark.cpu_only
def test_they_compile_to_one_graph():
    def run(logits):
        probs, _ = router.fused_topk_with_score_function(logits, 2, False, 4, 2, None, "sigmoid", logits[0])
        routing_map, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, "softmax")
        return probs, router.fused_moe_aux_loss(scores, routing_map.sum(0), len(logits), 8, 2, 0.1)

    logits = torch.randn(5, 8)
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(logits), run(logits))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk": 9}, ArgumentError, "topk is 9, expected 1 to 8"),
        ({"score_function": "tanh"}, ArgumentError, "score_function is 'tanh'"),
        ({"num_groups": 3, "group_topk": 1}, ArgumentError, "num_groups is 3"),
        ({"expert_bias": torch.zeros(8), "score_function": "softmax"}, ArgumentError, "expert_bias"),
        ({"expert_bias": torch.zeros(7)}, ShapeError, "expert_bias has shape"),
        ({"topk_indices": torch.zeros(1, 2)}, ArgumentError, "topk_indices"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    absent = dict.fromkeys(["num_groups", "group_topk", "scaling_factor", "expert_bias"])
    options = absent | {"topk": 2, "use_pre_softmax": False, "score_function": "sigmoid"} | change
    with pytest.raises(error, match=message):
        router.fused_topk_with_score_function(torch.zeros(1, 8), **options)
