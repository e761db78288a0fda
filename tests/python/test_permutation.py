"""The functions that move tokens between experts, against indexing in float64."""

import pytest
import torch
import torch.nn.functional as F
from gpus import one_gpu
from support import DTYPES, assert_same, threads

import nybble.pytorch as te
from nybble import recipe
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.functional import routes as _routes

SIZES = [(0, 8), (1, 1), (37, 5), (19, 200)]


def routing(tokens, experts=6, k=3):
    """A mask in which token 0 goes nowhere and expert 1 gets nothing, and k distinct choices a token."""
    mask = torch.rand(tokens, experts) < 0.5
    mask[:1], mask[:, 1] = False, False
    return mask, torch.rand(tokens, experts).topk(k).indices


def links_of(routing_map, map_type, rows=None):
    """The token and the slot of each row."""
    if map_type == "mask":
        slots, tokens = routing_map.T.nonzero().T
        return tokens[:rows], slots[:rows]
    order = routing_map.flatten().argsort(stable=True)[:rows]
    return order // routing_map.shape[1], order % routing_map.shape[1]


def with_gradients(function, *inputs):
    """The outputs, and the gradients of the inputs under fixed gradients that every type holds exactly."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    grads = [(torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def assert_matches(function, reference, *inputs):
    actual = with_gradients(function, *inputs)
    for got, wanted in zip(actual, with_gradients(reference, *(x.double() for x in inputs)), strict=True):
        torch.testing.assert_close(got, wanted.to(got.dtype), rtol=2 * torch.finfo(got.dtype).eps, atol=1e-4)


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("change", [0, -3, 4], ids=["all", "dropping", "spare_rows"])
def test_permute_and_unpermute_match_indexing(target, map_type, dtype, change):
    for tokens, hidden in SIZES:
        routing_map = routing(tokens)[map_type == "index"]
        rows = max(len(links_of(routing_map, map_type)[0]) + change, 1)
        token, slot = links_of(routing_map, map_type, rows)

        def ours(x, y, probs, routing_map=routing_map, rows=rows):
            permuted, row_id_map = te.moe_permute(x, routing_map, rows, map_type=map_type)
            return permuted, te.moe_unpermute(y, row_id_map, probs, x.shape, map_type)

        def plain(x, y, probs, token=token, slot=slot):
            weighted = y[: len(token)] * probs[token, slot, None]
            return F.pad(x[token], (0, 0, 0, len(y) - len(token))), torch.zeros_like(x).index_add(0, token, weighted)

        x, y = torch.randn(tokens, hidden, dtype=dtype), torch.randn(rows, hidden, dtype=dtype)
        assert_matches(ours, plain, x, y, torch.rand(routing_map.shape))


def test_without_weights_a_mask_sums_and_an_index_restores_order():
    x, (mask, index) = torch.randn(9, 20), routing(9)
    index[2, 1], index[3, 0] = -1, 2**40

    summed = te.moe_unpermute(*te.moe_permute(x, mask.int()))
    restored = te.moe_unpermute(*te.moe_permute(x, index, 0, map_type="index"), map_type="index")

    torch.testing.assert_close(summed, x * mask.sum(1, keepdim=True))
    assert_same(restored, x.repeat(3, 1).where(index.T.reshape(-1, 1) >= 0, 0))


@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("tokens", [0, 21])
def test_probs_follow_their_rows_and_padding_is_zero(align, tokens):
    mask, _ = routing(tokens)
    counts = mask.sum(0)
    token, slot = links_of(mask, "mask")

    def ours(x, probs):
        rows, weights, row_id_map, offsets, padded = te.moe_permute_and_pad_with_probs(x, probs, mask, counts, align)
        assert_same(padded, (counts + align - 1) // align * align)
        assert (
            offsets is None
            if padded.equal(counts)
            else offsets.tolist()[1:] == (padded - counts).cumsum(0).tolist()[:-1]
        )
        unpadded = te.moe_permute_with_probs(x, probs, mask, len(token))[:2]
        return rows, weights, te.moe_unpermute(rows, row_id_map, probs=probs, pad_offsets=offsets), *unpadded

    def plain(x, probs):
        def pad(values):
            return torch.cat([F.pad(part, (0, 0, 0, -len(part) % align)) for part in values.split(counts.tolist())])

        merged = x * (probs * mask).sum(1, keepdim=True)
        return pad(x[token]), pad(probs[token, slot, None])[:, 0], merged, x[token], probs[token, slot]

    assert_matches(ours, plain, torch.randn(tokens, 24), torch.rand(mask.shape))


def test_chunks_move_as_split_and_cat_move_them():
    sizes, order = torch.tensor([3, 0, 5, 1], dtype=torch.int32), torch.tensor([2, 0, 3, 1])

    def ours(x, probs):
        return te.moe_sort_chunks_by_index(x, sizes, order), *te.moe_sort_chunks_by_index_with_probs(
            x, probs, sizes, order
        )

    def plain(x, probs):
        return [torch.cat([values.split(sizes.tolist())[i] for i in order]) for values in (x, x, probs)]

    assert_matches(ours, plain, torch.randn(9, 33, dtype=torch.bfloat16), torch.rand(9))


@pytest.mark.parametrize(
    ("chosen", "align"), [(None, 16), (recipe.MXFP8BlockScaling(), 32), (recipe.NVFP4BlockScaling(), 128)]
)
def test_padding_follows_the_recipe_and_unpadding_undoes_it(chosen, align):
    counts = [5, 0, align, 17]

    def ours(x):
        with te.autocast(recipe=chosen):
            rows, padded = te.Fp8Padding(4)(x, counts)
            assert padded == [align, 0, align, max(align, 32)]
            return rows, te.Fp8Unpadding(4)(rows, torch.tensor(counts))

    def plain(x):
        return torch.cat([F.pad(part, (0, 0, 0, -len(part) % align)) for part in x.split(counts)]), x + 0

    assert_matches(ours, plain, torch.randn(sum(counts), 10))


def there_and_back(x, probs, mask, rows):
    permuted, weights, row_id_map = te.moe_permute_with_probs(x, probs, mask, rows)
    return permuted, weights, te.moe_unpermute(permuted, row_id_map, probs)


@pytest.mark.cpu_only
def test_strides_threads_and_results_that_bypass_the_cache_change_no_bit():
    x, (mask, _) = torch.randn(3100, 4096, dtype=torch.bfloat16), routing(3100, experts=3)
    probs, rows = torch.rand(mask.shape), 3100
    token, slot = links_of(mask, "mask", rows)

    def run(x, probs, mask):
        return with_gradients(lambda x, probs: there_and_back(x, probs, mask, rows), x, probs)

    with threads(3):
        expected = run(x, probs, mask)
    with threads(1):
        actual = run(*(t.T.contiguous().T for t in (x, probs, mask)))

    assert all(map(torch.equal, actual, expected))
    assert expected[0][: len(token)].equal(x[token])
    merged = torch.zeros(x.shape).index_add_(0, token, x[token] * probs[token, slot, None])
    assert expected[2].equal(merged.bfloat16())


def test_a_nan_reaches_its_own_token_and_no_other():
    x, mask = torch.ones(3, 40), torch.tensor([[1, 0], [1, 1], [0, 1]])
    x[1, 39] = torch.nan
    probs = torch.zeros(3, 2).where(mask.bool(), torch.nan)

    assert_same(there_and_back(x, probs, mask, 4)[2].isnan(), x.isnan())


def test_a_map_of_garbage_reads_and_writes_nothing_out_of_bounds():
    row_id_map = torch.tensor([[[9, 0], [0, 7]], [[-5, 0], [1, 1]]], dtype=torch.int32)

    y, dx, dprobs = with_gradients(
        lambda *a: [te.moe_unpermute(a[0], row_id_map, a[1])], torch.ones(2, 1), torch.ones(2, 2)
    )

    assert (y.tolist(), dx.tolist(), dprobs.tolist()) == ([[0], [1]], [[0], [-2]], [[0, 0], [0, -2]])


@pytest.mark.parametrize("tokens", [0, 50])
@pytest.mark.parametrize("rows", [20, 500])
def test_a_gpus_way_to_make_maps_gives_the_same(tokens, rows):
    mask, index = routing(tokens)
    index[::7, 1] = -1

    for offsets in (None, torch.arange(6)):
        assert_same(_routes.route_by_mask_with_scans(mask, rows, offsets), _routes.route_by_mask(mask, rows, offsets))
    assert_same(_routes.route_by_index_with_scans(index, rows), _routes.route_by_index(index, rows))


@one_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_matches_the_cpu(gpu, dtype):
    def run(x, probs, mask):
        return with_gradients(lambda x, probs: there_and_back(x, probs, mask, 60), x, probs)

    for tokens, hidden in [(0, 16), (21, 37), (40, 1040)]:
        inputs = torch.randn(tokens, hidden, dtype=dtype), torch.rand(tokens, 6), routing(tokens)[0]
        *actual, grad_probs = gpu.run(run, *inputs)
        *expected, wanted = run(*inputs)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        torch.testing.assert_close(grad_probs, wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.cpu_only
def test_all_of_them_compile_to_one_graph_and_run_on_meta():
    pad, unpad = te.Fp8Padding(2), te.Fp8Unpadding(2)

    def run(x, probs, mask, index, sizes):
        rows, row_id_map = te.moe_permute(x, index, -1, map_type="index")
        rows = te.moe_sort_chunks_by_index(rows, sizes, sizes.argsort())
        counts = [5, len(rows) - 5]
        rows = unpad(pad(rows, counts)[0] * 2, counts)
        return *there_and_back(x, probs, mask, 2 * len(x)), te.moe_unpermute(
            rows, row_id_map, probs[:, :3], map_type="index"
        )

    def padded(x, probs, mask):
        return te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 4)[:2] + te.moe_permute(x, mask)[:1]

    for tokens in (8, 11):
        x, probs, maps = torch.randn(tokens, 12), torch.rand(tokens, 6), routing(tokens)
        sizes = torch.tensor([2 * tokens, tokens])
        for function, others in ((run, (*maps, sizes)), (padded, maps[:1])):
            compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
            results = [with_gradients(lambda *a, f=f, b=others: f(*a, *b), x, probs) for f in (compiled, function)]
            torch.testing.assert_close(*results)
    inputs = x, probs, *maps, sizes
    assert [y.shape for y in run(*(t.to("meta") for t in inputs))] == [y.shape for y in run(*inputs)]


X, MASK = torch.ones(4, 8), torch.ones(4, 2, dtype=torch.bool)


def unpermute(**options):
    return te.moe_unpermute(*te.moe_permute(X, MASK, 8), **options)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: te.moe_permute(X.double(), MASK, 8), ArgumentTypeError, "inp is torch.float64"),
        (lambda: te.moe_permute(X[None], MASK, 8), ShapeError, "inp has shape"),
        (lambda: te.moe_permute(X, MASK[:3], 8), ShapeError, r"routing_map has shape \[3, 2\], expected \[4, 2\]"),
        (lambda: te.moe_permute(X, MASK, 8.0), ArgumentTypeError, "num_out_tokens"),
        (lambda: te.moe_permute(X, MASK, 2**31), ArgumentError, "rows is 2147483648"),
        (lambda: te.moe_permute(X, MASK, 8, map_type="index"), ArgumentTypeError, "routing_map is torch.bool"),
        (lambda: te.moe_permute(X, MASK, 8, map_type="dense"), ArgumentError, "map_type"),
        (lambda: te.moe_unpermute(X, MASK), ArgumentError, "row_id_map"),
        (lambda: unpermute(merging_probs=X), ShapeError, "merging_probs has shape"),
        (lambda: unpermute(merging_probs=X, probs=X), ArgumentError, "both"),
        (lambda: unpermute(restore_shape=(5, 8)), ShapeError, "restore_shape"),
        (
            lambda: te.moe_permute_and_pad_with_probs(X, X[:, :2], MASK, torch.tensor([4, 3]), 2),
            ArgumentError,
            "per_exp",
        ),
        (lambda: te.moe_sort_chunks_by_index(X, torch.tensor([1, 2]), torch.arange(2)), ArgumentError, "split_sizes"),
        (lambda: te.moe_sort_chunks_by_index(X, torch.tensor([2, 2]), torch.tensor([0, 0])), ArgumentError, "sorted_"),
        (lambda: te.Fp8Padding(2)(X, [4]), ArgumentError, "m_splits"),
        (lambda: te.Fp8Unpadding(2)(X, [1, 3]), ShapeError, "expected 32 rows"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()
