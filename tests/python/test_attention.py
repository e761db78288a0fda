"""DotProductAttention against its definition."""

import math
import random

import pytest
import torch
from plain_attention import assert_close, assert_same_function, attend, scores_of, totals
from support import assert_same
from torch.profiler import ProfilerActivity, profile

import nybble.pytorch as te
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError

HEADS = 6
DEFAULT_SLOPES = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])
PADDING_TYPES = ["padding", "padding_causal", "causal,padding", "padding_causal_bottom_right"]
DENSE_TYPES = ["no_mask", "causal", "causal_bottom_right", "arbitrary"]


class Case:
    """A random call, and what it should give. Its batch is built sequence by sequence, [batch, tokens, ...]."""

    def __init__(self, seed, lengths_from, longest, dtype=torch.float32, plain=False):
        choose = self.choose = random.Random(seed).choice
        self.lengths_from = lengths_from
        self.layout = "thd" if lengths_from.startswith("packed") else choose(["sbhd", "bshd"])
        self.mask_type = choose(DENSE_TYPES[: 3 if plain else 4] if lengths_from == "shape" else PADDING_TYPES)
        self.window = choose([None, None, (0, 0), (3, 1), (longest // 2, -1), (-1, 2), (-1, 0)])
        self.bottom_right = choose([None, False, True])
        self.bias_type = choose(["no_bias"] * 3 + ([] if plain else ["pre_scale_bias", "post_scale_bias", "alibi"]))
        self.scale = choose([None, 0.3])
        groups, sizes = choose([1, 2, HEADS]), choose([(8, 8), (8, 8), (8, 16), (8, 5) if plain else (12, 5)])
        self.layer = te.DotProductAttention(
            HEADS,
            sizes,
            groups,
            softmax_scale=self.scale,
            softmax_type=choose(["vanilla", "vanilla", "off-by-one", "learnable"]),
            return_max_logit=not plain and choose([False, False, False, True]),
        )
        for parameter in self.layer.parameters():
            parameter.data.normal_()

        batch, queries = choose([1, 3]), choose([1, longest // 3, longest])
        is_self = choose([False, True])
        keys = queries if is_self else choose([1, longest // 2, longest])
        shapes = (queries, HEADS, sizes[0]), (keys, groups, sizes[0]), (keys, groups, sizes[1])
        self.q, self.k, self.v = (torch.randn(batch, *shape).to(dtype).requires_grad_() for shape in shapes)
        self.real_queries = self.real_tokens(batch, queries)
        self.real_keys = self.real_queries if is_self else self.real_tokens(batch, keys)
        shape = [choose([1, size]) for size in (batch, HEADS, queries, keys)]
        self.bias = torch.randn(shape, requires_grad=choose([False, True])) if "scale" in self.bias_type else None
        self.slopes = choose([None, torch.rand(HEADS), torch.rand(batch, HEADS)]) if self.bias_type == "alibi" else None
        self.hidden = torch.rand(*shape[:2], queries, keys) < 0.4
        self.inputs = [x for x in (self.q, self.k, self.v, self.bias, *self.layer.parameters()) if x is not None]
        self.inputs = [x for x in self.inputs if x.requires_grad]

    def real_tokens(self, batch, tokens):
        if self.lengths_from == "shape":
            return torch.ones(batch, tokens, dtype=torch.bool)
        lengths = torch.tensor(
            [self.choose([tokens, tokens, *range(0, tokens, 1 + tokens // 4)]) for _ in range(batch)]
        )
        real = torch.arange(tokens) < lengths[:, None]
        if self.lengths_from == "mask":
            return self.choose([real, real.flip(1), real[:, torch.randperm(tokens)]])
        return real

    def lengths(self):
        queries, keys = self.real_queries, self.real_keys
        if self.lengths_from == "shape":
            return {"attention_mask": self.hidden if self.mask_type == "arbitrary" else None}
        if self.lengths_from == "mask":
            masks = ~queries[:, None, None], ~keys[:, None, None]
            return {"attention_mask": masks[0] if keys is queries else masks}
        options = {"cu_seqlens_q": totals(queries.sum(1).tolist())}
        options["cu_seqlens_kv"] = options["cu_seqlens_q"] if keys is queries else totals(keys.sum(1).tolist())
        if self.lengths_from == "packed with gaps":
            options["cu_seqlens_q_padded"] = totals([queries.shape[1]] * len(queries))
            options["cu_seqlens_kv_padded"] = totals([keys.shape[1]] * len(keys))
        return options

    def laid_out(self, x, real):
        if self.layout == "thd":
            return x[real] if self.lengths_from == "packed" else x.flatten(0, 1)
        return x.transpose(0, 1) if self.layout == "sbhd" else x

    def actual(self, layer=None):
        pairs = (self.q, self.real_queries), (self.k, self.real_keys), (self.v, self.real_keys)
        # What padding holds must not matter.
        operands = [self.laid_out(x.masked_fill(~real[..., None, None], math.nan), real) for x, real in pairs]
        return (self.layer if layer is None else layer)(
            *operands,
            qkv_format=self.layout,
            attn_mask_type=self.mask_type,
            window_size=self.window,
            bottom_right_diagonal=self.bottom_right,
            core_attention_bias_type=self.bias_type,
            core_attention_bias=self.bias,
            alibi_slopes=self.slopes,
            **self.lengths(),
        )

    def options(self, row):
        left, right = self.window or (-1, -1)
        if "causal" in self.mask_type:
            options = {"window": (left, 0), "bottom_right": "bottom_right" in self.mask_type}
        else:
            window = (-1, -1) if self.window == (-1, 0) else (left, right)
            options = {"window": window, "bottom_right": self.bottom_right is not False}
        bias = torch.zeros(len(self.q), HEADS, self.q.shape[1], self.k.shape[1])
        if self.bias is not None:
            bias = bias + self.bias * ((self.scale or self.q.shape[-1] ** -0.5) if "pre" in self.bias_type else 1)
        if self.mask_type == "arbitrary":
            bias = bias.masked_fill(self.hidden, -math.inf)
        if self.bias_type == "alibi":
            options["slopes"] = DEFAULT_SLOPES if self.slopes is None else self.slopes.expand(len(self.q), -1)[row]
        return options | {"bias": bias[row][:, self.real_queries[row]][..., self.real_keys[row]], "scale": self.scale}

    def expected(self):
        sinks = torch.zeros(HEADS) if self.layer.softmax_type == "off-by-one" else self.layer.softmax_offset
        out = torch.zeros(*self.q.shape[:2], HEADS * self.v.shape[-1], dtype=torch.float64)
        largest = [torch.full([HEADS, 1], -math.inf)]
        for row, (queries, keys) in enumerate(zip(self.real_queries, self.real_keys, strict=True)):
            q, k, v = self.q[row, queries], self.k[row, keys], self.v[row, keys]
            out[row, queries] = attend(q, k, v, sinks, **self.options(row))
            largest.append(scores_of(q, k, **self.options(row)).flatten(1))
        return self.laid_out(out, self.real_queries), torch.cat(largest, 1).amax(1).detach()

    def check(self, tolerance=2e-5, layer=None):
        actual, (expected, max_logit) = self.actual(layer), self.expected()
        if self.layer.return_max_logit:
            actual, largest = actual
            assert_close(largest.clamp(min=-99), max_logit.clamp(min=-99), tolerance)
        assert actual.dtype == self.q.dtype
        assert_same_function(actual, expected, self.inputs, tolerance)


LENGTHS_FROM = ["shape", "mask", "totals", "packed", "packed with gaps"]
every_kind_of_batch = pytest.mark.parametrize("lengths_from", LENGTHS_FROM)


@every_kind_of_batch
def test_attention_matches_its_definition(lengths_from):
    for seed in range(70):
        Case(seed, lengths_from, longest=21).check()


@every_kind_of_batch
def test_sequences_of_many_pieces_match(lengths_from):
    for seed in range(100, 108):
        Case(seed, lengths_from, longest=210).check()


@pytest.mark.parametrize("mask_type", PADDING_TYPES)
def test_short_sequences_under_a_mask_alone_match(mask_type):
    for seed in range(300, 312):
        case = Case(seed, "mask", longest=21, plain=True)
        case.mask_type, case.window, case.layer.softmax_type = mask_type, None, "vanilla"
        if case.layer.softmax_offset is None:
            case.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_match(dtype):
    for seed in range(200, 220):
        Case(seed, LENGTHS_FROM[seed % 5], 40, dtype).check(max(4 * torch.finfo(dtype).eps, 1e-6))


@pytest.mark.parametrize(("lengths_from", "seed"), [("shape", 3), ("mask", 4), ("packed with gaps", 11)])
def test_lengths_may_live_in_tensors_under_the_compiler(lengths_from, seed):
    torch.compiler.reset()
    case = Case(seed, lengths_from, longest=21)
    compiled = torch.compile(case.layer, fullgraph=True, backend="aot_eager")
    case.check(layer=compiled)

    is_self = case.real_keys is case.real_queries
    case.real_queries = case.real_tokens(*case.q.shape[:2])
    case.real_keys = case.real_queries if is_self else case.real_tokens(*case.k.shape[:2])
    with torch.compiler.set_stance("fail_on_recompile"):
        case.check(layer=compiled)


@pytest.mark.parametrize("tokens", [40, 300])
def test_dropout_drops_weights_and_its_gradient_has_the_same_mask(tokens):
    layer = te.DotProductAttention(2, (8, tokens), 1, attention_dropout=0.25, qkv_format="bshd")
    q, k = torch.randn(1, tokens, 2, 8, requires_grad=True), torch.randn(1, tokens, 1, 8, requires_grad=True)
    v = torch.eye(tokens)[None, :, None].requires_grad_()  # so the output is the weights

    torch.manual_seed(1)
    out = layer(q, k, v)

    kept = out[0].view(tokens, 2, tokens).transpose(0, 1) != 0
    assert kept.sum() / (tokens * (tokens + 1)) == pytest.approx(0.75, abs=1.5 / tokens)
    assert not torch.equal(kept[0], kept[1])
    assert_same_function(out[0], attend(q[0], k[0], v[0], dropout_factors=kept / 0.75, window=(-1, 0)), [q, k, v])
    assert not torch.equal(layer(q, k, v), out)
    torch.manual_seed(1)
    assert_same(layer(q, k, v), out)
    assert_close(layer.eval()(q, k, v)[0], attend(q[0], k[0], v[0], window=(-1, 0)))


def peak_bytes(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


LINEAR_MEMORY = {
    "causal": lambda n: {},
    "dropout": lambda n: {},
    "two head sizes": lambda n: {},
    "sinks": lambda n: {},
    "bottom right": lambda n: {"attn_mask_type": "causal_bottom_right"},
    "window": lambda n: {"window_size": (n // 4, 0)},
    "alibi": lambda n: {"core_attention_bias_type": "alibi"},
    "padded": lambda n: {"attn_mask_type": "padding_causal", "attention_mask": torch.arange(n).view(1, 1, 1, n) < 9},
    "packed": lambda n: (
        {"attn_mask_type": "padding_causal", "qkv_format": "thd"}
        | dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], totals([n - 9, 9]))
    ),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", LINEAR_MEMORY)
def test_memory_is_linear_in_the_tokens(name):
    sizes = (8, 4) if name == "two head sizes" else (8, 8)
    softmax_type = "learnable" if name == "sinks" else "vanilla"
    layer = te.DotProductAttention(2, sizes, 1, 0.1 * (name == "dropout"), softmax_type=softmax_type)

    def peak(tokens):
        batch = () if name == "packed" else (1,)
        q = torch.randn(tokens - 5 * (name == "bottom right"), *batch, 2, 8, requires_grad=True)
        k, v = (torch.randn(tokens, *batch, 1, size, requires_grad=True) for size in sizes)
        return peak_bytes(lambda: layer(q, k, v, **LINEAR_MEMORY[name](tokens)).sum().backward())

    assert peak(3000) < 3.3 * peak(1000)


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("options", [{}, {"attention_dropout": 0.01}, {"window_size": (2, 0)}])
def test_a_nan_never_comes_out_finite(tokens, options):
    for poisoned in range(3):
        operands = [torch.randn(tokens, 1, 1, 8) for _ in range(3)]
        operands[poisoned][0, 0, 0, 0] = math.nan

        assert te.DotProductAttention(1, 8, **options)(*operands)[0, 0, 0].isnan()


@pytest.mark.parametrize("shape", [(0, 2, 0), (0, 2, 5), (5, 2, 0), (5, 0, 5)])
def test_no_tokens_give_zeros(shape):
    queries, batch, keys = shape
    q, k = torch.randn(queries, batch, 2, 8, requires_grad=True), torch.randn(keys, batch, 2, 8, requires_grad=True)

    out = te.DotProductAttention(2, 8, attention_dropout=0.1)(q, k, k)

    assert_same(out, torch.zeros(queries, batch, 16))
    assert_same(torch.autograd.grad(out.sum(), k)[0], torch.zeros_like(k))


@pytest.mark.parametrize("options", [{}, {"window_size": (5, 0)}])
def test_strides_change_no_bit(options):
    def results(x):
        x = x.detach().requires_grad_()
        out = te.DotProductAttention(2, 8, **options)(x, x, x)
        return out, *torch.autograd.grad(out.sum(), x)

    for x in (
        torch.randn(8, 2, 3, 20).permute(3, 2, 1, 0),
        torch.randn(20, 3, 4, 8)[:, :, ::2],
        torch.randn(961)[1:].view(20, 3, 2, 8),
        torch.randn(8).expand(20, 3, 2, 8),
    ):
        for actual, expected in zip(results(x), results(x.contiguous()), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("options", [{}, {"return_max_logit": True, "window_size": (5, 0)}])
def test_autocast_only_casts_the_inputs(options):
    layer, x = te.DotProductAttention(2, 8, **options), torch.randn(20, 3, 2, 8)

    with torch.autocast(x.device.type, torch.bfloat16):
        out = layer(x, x, x.bfloat16())

    assert_same(out[0], layer(*[x.bfloat16()] * 3)[0])


PACKED = {"qkv_format": "thd", "attn_mask_type": "padding"} | dict.fromkeys(
    ["query_layer", "key_layer", "value_layer"], torch.ones(5, 2, 8)
)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ShapeError, r"key_layer has shape \[5, 3, 1, 8\]", {"key_layer": torch.ones(5, 3, 1, 8)}),
        (ShapeError, "a value for each key", {"value_layer": torch.ones(4, 3, 2, 8)}),
        (ArgumentTypeError, "value_layer is torch.float16", {"value_layer": torch.ones(5, 3, 2, 8).half()}),
        (ArgumentError, "attn_mask_type is 'casual'", {"attn_mask_type": "casual"}),
        (ArgumentError, "window_size is", {"window_size": (-2, 0)}),
        (ArgumentError, "attention_mask is None", {"attn_mask_type": "padding"}),
        (ArgumentTypeError, "expected torch.bool", {"attn_mask_type": "padding", "attention_mask": torch.ones(3)}),
        (ShapeError, r"expected \[3, 1, 1, 5\]", {"attn_mask_type": "padding", "attention_mask": torch.ones(3, 5) > 0}),
        (ShapeError, "broadcasts to", {"attn_mask_type": "arbitrary", "attention_mask": torch.ones(4, 5) > 0}),
        (ArgumentError, "core_attention_bias is given", {"core_attention_bias": torch.ones(1, 1, 5, 5)}),
        (ArgumentError, "alibi_slopes is given", {"alibi_slopes": torch.ones(2)}),
        (ArgumentError, "needs a padding type", PACKED | {"attn_mask_type": "causal"}),
        (ArgumentError, "cu_seqlens_q is None", PACKED),
        (ArgumentError, "does not fit", PACKED | {"cu_seqlens_q": totals([2, 4]), "cu_seqlens_kv": totals([2, 3])}),
        (ShapeError, "has 1 sequences", PACKED | {"cu_seqlens_q": totals([2, 3]), "cu_seqlens_kv": totals([5])}),
        (ArgumentError, "fp8_output is True", {"fp8_output": True}),
        (ArgumentError, "score_mod is given", {"score_mod": abs}),
        (ArgumentTypeError, "unknown argument 'mask'", {"mask": None}),
    ],
)
def test_bad_arguments_are_named(error, message, change):
    operands = dict.fromkeys(["query_layer", "key_layer", "value_layer"], torch.ones(5, 3, 2, 8))
    with pytest.raises(error, match=message):
        te.DotProductAttention(2, 8)(**operands | change)


@pytest.mark.parametrize("mask_type", ["causal", "no_mask"])
def test_a_mask_of_keys_is_read_under_a_type_without_padding(mask_type):
    q, k, v = torch.randn(3, 2, 20, HEADS, 8)
    keys = torch.rand(2, 1, 1, 20) < 0.4
    future = torch.ones(20, 20, dtype=torch.bool).triu(1) & (mask_type == "causal")
    layer = te.DotProductAttention(HEADS, 8, qkv_format="bshd")

    result = layer(q, k, v, keys, attn_mask_type=mask_type)

    torch.testing.assert_close(result, layer(q, k, v, keys | future, attn_mask_type="arbitrary"))


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", ["true hides", "true keeps", "added", "flat"])
def test_a_causal_type_refuses_the_padding_that_it_would_miss(form):
    def mask(real):
        seen = real[:, None, None] & torch.ones(5, 5, dtype=torch.bool).tril()
        return {"true hides": ~seen, "true keeps": seen, "added": ~seen * -1e9, "flat": real.long()}[form]

    x, real = torch.randn(2, 5, HEADS, 8), torch.arange(5) < torch.tensor([[5], [3]])
    layer = te.DotProductAttention(HEADS, 8, qkv_format="bshd")

    assert layer(x, x, x, mask(real), cu_seqlens_q=totals([5, 5])).equal(layer(x, x, x))
    with pytest.raises(ArgumentError, match="hides a sequence's first token"):
        layer(x, x, x, mask(real.flip(1)))
    with pytest.raises(ArgumentError, match="cu_seqlens_q has a length other than"):
        layer(x, x, x, cu_seqlens_q=totals([5, 3]))
