"""The calls that attention makes to PyTorch's FlashAttention on a GPU, here answered by a model of that kernel."""

import itertools
import math

import pytest
import torch
from plain_attention import attend, scores_of
from test_attention import Case, every_kind_of_batch
from test_kv_cache import RAGGED, Model, assert_decodes_as_a_full_pass

import nybble.pytorch as te
from nybble.errors import ArgumentError
from nybble.pytorch.attention import _flash

pytestmark = pytest.mark.cpu_only


def model(query, key, value, boundaries, longest, is_causal, scale, window_size_left, window_size_right, used=None):
    """Rows that the kernel would not write are NaN, and a query with no key has an infinite denominator."""
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (*boundaries, *([] if used is None else [used])))
    assert longest[0] > 1
    out, log_sums = torch.full_like(query, math.nan), torch.full(query.shape[1::-1], math.nan)
    window = window_size_left, 0 if is_causal else window_size_right
    options = {"window": window, "bottom_right": True, "scale": scale}
    sequences = zip(*(itertools.pairwise(x.tolist()) for x in boundaries), strict=True)
    for index, ((first, last), (first_key, last_key)) in enumerate(sequences):
        keys = slice(first_key, last_key if used is None else first_key + used[index])
        if last - first <= longest[0]:
            out[first:last] = attend(query[first:last], key[keys], value[keys], **options).view(-1, *query.shape[1:])
            sums = scores_of(query[first:last], key[keys], **options).logsumexp(-1).detach()
            log_sums[:, first:last] = sums.where(sums != -math.inf, math.inf)
    return out, log_sums


def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, seqused_k=None, **options):
    results = model(q, k, v, (cu_q, cu_k), (max_q, max_k), is_causal, used=seqused_k, **options)
    return *results, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def backward(grad, q, k, v, out, log_sums, cu_q, cu_k, max_q, max_k, dropout, is_causal, state, unused, **options):
    """As the kernel does, from the output and the denominators that it is given."""
    assert (state.dtype, log_sums.shape) == (torch.uint64, q.shape[1::-1])
    grads = [torch.full_like(x, math.nan) for x in (q, k, v)]
    window = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    for queries, keys in zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in (cu_q, cu_k)), strict=True):
        scores = scores_of(q[queries], k[keys], window, True, scale=options["scale"])
        weights = (scores - log_sums[:, queries, None]).exp().float()
        all_keys, all_values = (x[keys].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        products = torch.einsum("ihd,jhd->hij", grad[queries], all_values) - (grad * out)[queries].sum(-1).T[..., None]
        grad_scores = weights * products * options["scale"]
        grads[0][queries] = torch.einsum("hij,jhd->ihd", grad_scores, all_keys)
        for index, matrix, other in ((1, grad_scores, q), (2, weights, grad)):
            by_head = torch.einsum("hij,ihd->jhd", matrix, other[queries])
            grads[index][keys] = by_head.unflatten(1, (k.shape[1], -1)).sum(2)
    return tuple(grads)


@pytest.fixture
def calls(monkeypatch):
    """The models stand behind PyTorch's own operators, so its schemas check each call."""
    made = []
    monkeypatch.setattr(_flash, "has_kernel", lambda query: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", lambda *a, **k: made.append(k) or forward(*a, **k), "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield made


@every_kind_of_batch
def test_every_batch_can_go_in_one_launch(calls, lengths_from):
    for seed in range(30):
        Case(seed, lengths_from, longest=21, plain=True).check()

    assert len(calls) >= 15


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_a_ragged_cache_is_read_in_place(calls, layout):
    layers = Model(layout, num_gqa_groups=2)

    assert_decodes_as_a_full_pass(layers, RAGGED, layers.new_cache())

    assert sum("seqused_k" in options for options in calls) == 2 * len(RAGGED)


def test_a_bound_on_the_lengths_that_is_too_small_is_refused(calls):
    x, lengths = torch.randn(12, 2, 8), torch.tensor([0, 5, 12])
    layer = te.DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding")

    with pytest.raises(ArgumentError, match="longer than max_seqlen_q"):
        layer(x, x, x, cu_seqlens_q=lengths, cu_seqlens_kv=lengths, max_seqlen_q=6, max_seqlen_kv=6)
