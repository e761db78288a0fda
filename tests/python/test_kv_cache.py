import copy

import pytest
import torch
from plain_attention import assert_close, attend, totals
from plain_block import FFN, HEADS, HIDDEN, randomized
from test_attention import peak_bytes
from test_transformer import laid_out

import nybble.pytorch as te
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError

# Sequences join, leave, change places, pause and take several tokens at once. "d" takes over the row of "a".
RAGGED = [{"a": 5, "b": 2}, {"a": 1, "b": 1, "c": 18}, {"c": 1, "b": 3}, {"d": 4, "c": 0, "b": 1}, {"b": 1, "d": 1}]
EVEN = [{"a": 16, "b": 16}, {"a": 1, "b": 1}, {"a": 3, "b": 3}, {"b": 1}]


class Model(torch.nn.Module):
    def __init__(self, layout, dtype=torch.float32, **options):
        super().__init__()
        self.layout, self.dtype, self.groups = layout, dtype, options.get("num_gqa_groups", HEADS)
        self.freqs = te.RotaryPositionEmbedding(8)(21)
        options |= {"self_attn_mask_type": "padding_causal", "attn_input_format": layout, "params_dtype": dtype}
        self.layers = torch.nn.ModuleList(
            randomized(te.TransformerLayer(HIDDEN, FFN, HEADS, layer_number=n, **options)).eval() for n in (1, 2)
        )

    def forward(self, x, **options):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.freqs, **options)
        return x

    def new_cache(self):
        return te.InferenceParams(3, 21, self.groups, 8, self.dtype)


@torch.no_grad()
def assert_decodes_as_a_full_pass(model, steps, cache, forward=None, tolerance=1e-4, **options):
    inputs = {name: torch.randn(21, HIDDEN).to(model.dtype) for name in "abcd"}
    full = {
        name: model(laid_out([x], model.layout), cu_seqlens_q=totals([21]), **options).view(21, HIDDEN)
        for name, x in inputs.items()
    }
    for step in steps:
        cache.pre_step(step)
        new = {name: slice(cache.sequences[name] - count, cache.sequences[name]) for name, count in step.items()}
        x, expected = (laid_out([rows[name][new[name]] for name in step], model.layout) for rows in (inputs, full))

        y = (model if forward is None else forward)(x, inference_params=cache, **options)

        assert cache.get_seqlens_pre_step().tolist()[: len(step)] == [tokens.start for tokens in new.values()]
        assert_close(y * (expected != 0), expected, tolerance)


@pytest.mark.parametrize("steps", [RAGGED, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_cached_decoding_matches_a_full_pass(layout, steps):
    model = Model(layout, num_gqa_groups=2)
    with torch.inference_mode():
        cache = model.new_cache()
        assert_decodes_as_a_full_pass(model, steps, cache)

    cache.reset()
    assert_decodes_as_a_full_pass(model, steps, cache, window_size=(4, 0))
    cache.reset()
    assert_decodes_as_a_full_pass(model, steps, copy.deepcopy(cache), core_attention_bias_type="alibi")


@pytest.mark.parametrize("steps", [RAGGED, EVEN], ids=["ragged", "even"])
def test_decoding_in_bfloat16_with_sinks(steps):
    model = Model("bshd", torch.bfloat16, softmax_type="learnable")

    assert_decodes_as_a_full_pass(model, steps, model.new_cache(), tolerance=0.03)


def test_one_compiled_graph_follows_the_cache():
    torch.compiler.reset()
    model = Model("bshd")
    del model.layers[1]
    cache, graphs = model.new_cache(), []
    cache.allocate_memory(1)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)

    steps = [{"a": 1, "b": 1}, {"a": 1, "b": 1}, {"c": 1, "a": 1}, {"a": 1, "c": 1}]
    assert_decodes_as_a_full_pass(model, steps, cache, compiled)
    assert len(graphs) == 1


@torch.no_grad()
def test_two_head_sizes_and_gaps_between_packed_sequences():
    layer = te.DotProductAttention(2, (12, 8), qkv_format="thd", attn_mask_type="padding_causal")
    cache = te.InferenceParams(2, 9, 2, 12, torch.float32, head_dim_v=8)
    operands = [torch.randn(8, 2, size) for size in (12, 12, 8)]

    cache.pre_step({0: 2, 1: 3})
    layer(*operands, inference_params=cache, cu_seqlens_q_padded=totals([4, 4]))
    cache.pre_step({0: 1, 1: 1})
    out = layer(*(x[[2, 7]] for x in operands), inference_params=cache)

    expected = [attend(*(x[tokens] for x in operands))[-1] for tokens in (slice(0, 3), slice(4, 8))]
    assert_close(out, torch.stack(expected))


@pytest.mark.cpu_only
@pytest.mark.parametrize("prompts", [{0: 2000, 1: 2000}, {1: 2000, 0: 1500}])
@torch.no_grad()
def test_a_step_copies_none_of_the_cache(prompts):
    layer = te.DotProductAttention(2, 64, 1, qkv_format="bshd", attn_mask_type="padding_causal")
    cache = te.InferenceParams(2, 2048, 1, 64, torch.bfloat16)

    def step(counts):
        cache.pre_step(counts)
        x = torch.ones(2, max(counts.values()), 2, 64, dtype=torch.bfloat16)
        layer(x, x[:, :, :1], x[:, :, 1:], inference_params=cache, window_size=(0, 0) if x.shape[1] > 1 else None)

    step(prompts)
    one_sequences_keys = 1500 * 64 * 2
    assert peak_bytes(lambda: step({0: 1, 1: 1})) < one_sequences_keys / 2


def test_a_refused_step_changes_nothing():
    cache = te.InferenceParams(2, 5, 1, 8, torch.float32)
    cache.pre_step({7: 4})

    with pytest.raises(ArgumentError, match="takes sequence 7 to 6 tokens, but max_sequence_length is 5"):
        cache.pre_step({8: 1, 7: 2})
    with pytest.raises(ArgumentError, match="has 3 sequences, but max_batch_size is 2"):
        cache.pre_step({1: 1, 2: 1, 3: 1})
    with pytest.raises(ArgumentError, match=r"step_dict\[7\] is -1"):
        cache.pre_step({7: -1})
    assert cache.sequences == {7: 4}
    cache.pre_step({8: 2, 7: 1})
    assert (cache.cu_seqlens_q.tolist(), cache.cu_seqlens_kv.tolist()) == ([0, 2, 3], [0, 2, 7])


def test_misuse_is_named():
    model, x = Model("bshd"), torch.randn(1, 2, HIDDEN)
    cache = model.new_cache()
    with pytest.raises(ArgumentError, match="call its pre_step"):
        model(x, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(ShapeError, match=r"too few for the step's lengths \[3\]"):
        model(x, inference_params=cache)
    cache.pre_step({1: 2})
    with pytest.raises(ArgumentError, match="inference_params needs a padding type"):
        model(x, inference_params=cache, self_attn_mask_type="causal")
    with pytest.raises(ArgumentTypeError, match=r"inference_params has dtype torch\.float32"):
        Model("bshd", torch.bfloat16)(x.bfloat16(), inference_params=cache)
    with pytest.raises(ShapeError, match="num_heads_kv"):
        Model("bshd", num_gqa_groups=1)(x, inference_params=cache)
    with pytest.raises(ArgumentError, match="inference_params has no backward pass"):
        model(x, inference_params=cache).sum().backward()
