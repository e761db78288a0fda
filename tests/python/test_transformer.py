"""MultiheadAttention and TransformerLayer."""

import copy
import functools

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from layers import assert_same_records, every_recipe, run, train, without_noise
from plain_attention import assert_close, assert_same_function, totals
from plain_block import FFN, HEADS, HIDDEN, PlainBlock, randomized
from support import assert_same
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention import apply_rotary_pos_emb

LLAMA = {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu", "bias": False}
VARIANTS = {
    "gpt": {},
    "llama": LLAMA,
    "interleaved": {"num_gqa_groups": 2, "fuse_qkv_params": True, "rotary_pos_interleaved": True, "kv_channels": 12},
    "stacked": {"num_gqa_groups": 1, "fuse_qkv_params": True, "qkv_weight_interleaved": False},
    "bert": {"output_layernorm": True, "apply_residual_connection_post_layernorm": True, "window_size": (3, 2)},
    "falcon": {"parallel_attention_mlp": True, "zero_centered_gamma": True},
    "qwen": {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "zero_centered_gamma": True},
    "sinks": {"qk_norm_type": "L2Normalization", "softmax_type": "learnable", "window_size": (4, 0)},
    "decoder": {"layer_type": "decoder", "num_gqa_groups": 2, "apply_residual_connection_post_layernorm": True},
    "fused decoder": {
        "layer_type": "decoder",
        "num_gqa_groups": 2,
        "fuse_qkv_params": True,
        "qk_norm_type": "LayerNorm",
    },
}


def block(**options):
    return te.TransformerLayer(HIDDEN, FFN, HEADS, **{"hidden_dropout": 0, "attention_dropout": 0} | options)


def angles(tokens=24):
    return te.RotaryPositionEmbedding(8)(tokens)


def laid_out(sequences, layout):
    return torch.cat(sequences) if layout == "thd" else pad_sequence(sequences, batch_first=layout == "bshd")


def padding_mask(lengths):
    return (torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None])[:, None, None]


@pytest.mark.parametrize("has_angles", [False, True])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_layer_matches_plain_arithmetic(name, layout, has_angles):
    """Rows of one length in "sbhd", padded ones in "bshd", and packed sequences."""
    lengths, memory_lengths = ([18] * 3, [7] * 3) if layout == "sbhd" else ([18, 1, 5], [3, 7, 7])
    mask_type = "padding" if name == "bert" else "padding_causal"
    mask_type = {"padding": "no_mask", "padding_causal": "causal"}[mask_type] if layout == "sbhd" else mask_type
    options = VARIANTS[name] | {"self_attn_mask_type": mask_type}
    layer = randomized(block(attn_input_format=layout, **options))
    sequences, memories = ([torch.randn(n, HIDDEN, requires_grad=True) for n in ns] for ns in (lengths, memory_lengths))
    freqs, is_decoder = angles() if has_angles else None, "decoder" in name
    given = {"cu_seqlens_q": totals(lengths)} if layout == "thd" else {"attention_mask": padding_mask(lengths)}
    if is_decoder:
        given["encoder_output"] = laid_out(memories, layout)
        given["enc_dec_attn_mask_type"] = "no_mask" if layout == "sbhd" else "padding"
        given["enc_dec_attn_mask"] = None if layout == "sbhd" else (padding_mask(lengths), padding_mask(memory_lengths))
        given["cu_seqlens_kv"] = totals(memory_lengths) if layout == "thd" else None

    y = layer(laid_out(sequences, layout), rotary_pos_emb=freqs, **given)

    plain = PlainBlock(layer, **options)
    expected = [plain(x, freqs, memory if is_decoder else None) for x, memory in zip(sequences, memories, strict=True)]
    is_real = laid_out([torch.ones(n, 1) for n in lengths], layout)
    assert_same_function(y * is_real, laid_out(expected, layout), [*sequences, *memories, *layer.parameters()], 1e-4)


def test_gaps_between_packed_sequences_reach_no_gradient():
    layer = randomized(block(attn_input_format="thd", self_attn_mask_type="padding_causal"))
    x, real = torch.randn(12, HIDDEN), [0, 1, 8, 9, 10]
    lengths = {"cu_seqlens_q": totals([2, 3]), "rotary_pos_emb": angles(3)}  # fewer positions than a slot has

    y = layer(x, cu_seqlens_q_padded=totals([8, 4]), **lengths)

    assert_same_function(y[real], layer(x[real], **lengths), list(layer.parameters()))


def test_multihead_attention_matches_pytorchs():
    ours = te.MultiheadAttention(HIDDEN, HEADS, fuse_qkv_params=True, qkv_weight_interleaved=False, return_bias=True)
    theirs = torch.nn.MultiheadAttention(HIDDEN, HEADS)
    theirs.in_proj_weight, theirs.in_proj_bias = randomized(ours).qkv.parameters()
    theirs.out_proj.weight, theirs.out_proj.bias = ours.proj.parameters()
    x, hidden = (
        torch.randn(9, 2, HIDDEN, requires_grad=True),
        ~torch.eye(9, dtype=torch.bool) & (torch.rand(9, 9) < 0.5),
    )

    y, bias = ours.eval()(x, hidden, attn_mask_type="arbitrary")

    assert_same_function(y + bias, theirs(x, x, x, attn_mask=hidden)[0], [x, *ours.parameters()])


def test_state_dict_keys_are_transformer_engines():
    def shapes(module):
        return {key: tuple(value.shape) for key, value in module.state_dict().items()}

    assert list(shapes(block(qk_norm_type="RMSNorm", kv_channels=6, **LLAMA)).items()) == [
        ("self_attention.q_norm.weight", (6,)),
        ("self_attention.q_norm._extra_state", (0,)),
        ("self_attention.k_norm.weight", (6,)),
        ("self_attention.k_norm._extra_state", (0,)),
        ("self_attention.layernorm_qkv.layer_norm_weight", (32,)),
        ("self_attention.layernorm_qkv.query_weight", (24, 32)),
        ("self_attention.layernorm_qkv.key_weight", (12, 32)),
        ("self_attention.layernorm_qkv.value_weight", (12, 32)),
        ("self_attention.layernorm_qkv._extra_state", (0,)),
        ("self_attention.core_attention._extra_state", (0,)),
        ("self_attention.proj.weight", (32, 24)),
        ("self_attention.proj._extra_state", (0,)),
        ("layernorm_mlp.layer_norm_weight", (32,)),
        ("layernorm_mlp.fc1_weight", (96, 32)),
        ("layernorm_mlp.fc2_weight", (32, 48)),
        ("layernorm_mlp._extra_state", (0,)),
    ]
    cross = te.MultiheadAttention(HIDDEN, HEADS, attention_type="cross", bias=False)
    names = "query_layer.weight", "key_value.key_weight", "key_value.value_weight", "proj.weight"
    assert tuple(dict(cross.named_parameters())) == names


def unfused(layer):
    """The same parameters in single norms and linear layers."""

    def sharing(module, weight, bias):
        module.weight, module.bias = weight, bias
        return module

    qkv, proj, mlp = layer.self_attention.layernorm_qkv, layer.self_attention.proj, layer.layernorm_mlp
    norms = [sharing(te.LayerNorm(HIDDEN), m.layer_norm_weight, m.layer_norm_bias) for m in (qkv, mlp)]
    pairs = qkv.weight, qkv.bias, proj.weight, proj.bias, mlp.fc1_weight, mlp.fc1_bias, mlp.fc2_weight, mlp.fc2_bias
    linears = [sharing(te.Linear(*w.T.shape), w, b) for w, b in zip(pairs[::2], pairs[1::2], strict=True)]

    def forward(x):
        q, k, v = linears[0](norms[0](x)).unflatten(-1, (HEADS, 3, -1)).unbind(-2)
        q, k = apply_rotary_pos_emb(q, angles()), apply_rotary_pos_emb(k, angles())
        context = F.scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in (q, k, v)), is_causal=True)
        x = x + linears[1](context.permute(2, 0, 1, 3).flatten(2))
        return x + linears[3](F.relu(linears[2](norms[1](x))))

    return forward


@every_recipe
def test_a_quantized_layer_matches_its_unfused_composition(make_recipe):
    layer = randomized(block(fuse_qkv_params=True, activation="relu"))
    x = torch.randn(24, 2, HIDDEN, requires_grad=True)

    with te.autocast(recipe=without_noise(make_recipe)):
        y, expected = layer(x, rotary_pos_emb=angles()), unfused(layer)(x)

    assert_same_function(y, expected, [x, *layer.parameters()], 1e-5)
    assert (y - layer(x, rotary_pos_emb=angles())).abs().max() > 0.01


@every_recipe
def test_strides_change_no_bit(make_recipe):
    layer, chosen = block(), without_noise(make_recipe)
    views = torch.randn(HIDDEN, 2, 20).permute(2, 1, 0), torch.randn(20, 2, 2 * HIDDEN)[..., ::2]
    for x, grad in (views, (torch.randn(40 * HIDDEN + 1)[1:].view(20, 2, -1), torch.ones(()).expand(20, 2, HIDDEN))):
        expected = run(copy.deepcopy(layer), x.contiguous(), grad.contiguous(), chosen, rotary_pos_emb=angles())
        actual = run(copy.deepcopy(layer), x, grad, chosen, rotary_pos_emb=angles())
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted)


def noisy_block(seed=0):
    """With every source of randomness."""
    torch.manual_seed(seed)
    return block(hidden_dropout=0.1, attention_dropout=0.1, drop_path_rate=0.1)


def train_block(layer, chosen, steps, wrap=lambda forward, x: forward(x)):
    forward = functools.partial(layer, rotary_pos_emb=angles())
    return train(layer, chosen, steps, lambda x: wrap(forward, x.view(12, 2, HIDDEN)), features=HIDDEN)


STATEFUL_RECIPES = [functools.partial(recipe.DelayedScaling, amax_history_len=3), recipe.NVFP4BlockScaling]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("make_recipe", STATEFUL_RECIPES)
def test_recompute_changes_no_bit(make_recipe, use_reentrant):
    expected = train_block(noisy_block(), make_recipe(), range(3))

    wrap = functools.partial(checkpoint, use_reentrant=use_reentrant)
    assert_same_records(train_block(noisy_block(), make_recipe(), range(3), wrap), expected)


@pytest.mark.parametrize("make_recipe", STATEFUL_RECIPES)
def test_evaluation_leaves_training_alone(make_recipe):
    expected = train_block(noisy_block(), make_recipe(), range(2))

    layer, records = noisy_block(), []
    for step, mode in enumerate([torch.no_grad, torch.inference_mode]):
        with torch.random.fork_rng(), mode(), te.autocast(recipe=make_recipe()):
            layer(torch.randn(12, 2, HIDDEN), rotary_pos_emb=angles())
        records += train_block(layer, make_recipe(), [step])
    assert_same_records(records, expected)


def test_a_saved_layer_resumes_identically():
    chosen = STATEFUL_RECIPES[0]()
    expected = train_block(noisy_block(), chosen, range(4))[2:]

    layer = noisy_block()
    train_block(layer, chosen, range(2))
    with torch.random.fork_rng():
        for seed in (1, 2):
            saved, layer = safetensors.torch.save(layer.state_dict()), noisy_block(seed)
            layer.load_state_dict(safetensors.torch.load(saved))
    assert_same_records(train_block(layer, chosen, range(2, 4)), expected)


@pytest.mark.parametrize(("option", "dims"), [("hidden_dropout", ()), ("drop_path_rate", (1, 2))])
def test_dropout_takes_the_branch_with_its_bias_and_leaves_the_residual(option, dims):
    layer, x = randomized(block(parallel_attention_mlp=True, **{option: 0.25})), torch.randn(400, 2, HIDDEN)

    branch = layer(x) - x

    kept = (branch != 0).any(dims, keepdim=True) if dims else branch != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=2 * kept.numel() ** -0.5)
    assert_close(branch, (layer.eval()(x) - x) * kept / 0.75)


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_a_layer_compiles_whole(layout):
    torch.compiler.reset()
    mask_type = "padding_causal" if layout == "thd" else "causal"
    layer = randomized(block(attn_input_format=layout, self_attn_mask_type=mask_type, **LLAMA))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lengths in ([20, 4], [9, 20]):  # the second has the compiler make its sizes symbolic
        x = laid_out([torch.randn(n, HIDDEN) for n in lengths], layout).requires_grad_()
        options = {"rotary_pos_emb": angles(), "cu_seqlens_q": totals(lengths) if layout == "thd" else None}
        with te.autocast(recipe=recipe.MXFP8BlockScaling()):
            y, expected = compiled(x, **options), layer(x, **options)
        assert_same_function(y, expected, [x, *layer.parameters()], 1e-6)


def test_compiled_dropout_is_the_same_under_a_checkpoint():
    layer = te.MultiheadAttention(HIDDEN, HEADS, attention_dropout=0.5)
    x = torch.randn(20, 2, HIDDEN, requires_grad=True)
    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager")

    torch.manual_seed(1)
    y = compiled(x)
    torch.manual_seed(1)
    assert_same_function(y, layer(x), [x, *layer.parameters()], 1e-6)


def test_a_layer_survives_copies_casts_and_the_meta_device():
    options = {"qk_norm_type": "LayerNorm", "softmax_type": "learnable", "output_layernorm": True}
    layer, x = block(**options), torch.randn(20, 2, HIDDEN)
    expected = layer(x, rotary_pos_emb=angles())
    deferred = block(device="meta", **options)

    assert all(parameter.is_meta for parameter in deferred.parameters())
    y = deferred(x.to("meta"), rotary_pos_emb=angles().to("meta"))
    assert torch.autograd.grad(y.sum(), deferred.self_attention.qkv.key_weight)[0].shape == (HIDDEN, HIDDEN)
    deferred.reset_parameters()
    deferred.load_state_dict(layer.state_dict())
    for other in (deferred, copy.deepcopy(layer)):
        assert_same(other(x, rotary_pos_emb=angles()), expected)
    with torch.autocast(x.device.type, torch.bfloat16):
        mixed = layer(x, rotary_pos_emb=angles())
    for y in (mixed, layer.to(torch.bfloat16)(x.bfloat16(), rotary_pos_emb=angles())):
        assert y.dtype == torch.bfloat16
        assert_close(y, expected, 0.02)


@pytest.mark.parametrize("shape", [(0, 2), (5, 0)])
def test_no_tokens_give_zero_gradients(shape):
    x = torch.randn(*shape, HIDDEN)

    y, *grads = run(noisy_block(), x, x, recipe.MXFP8BlockScaling(), rotary_pos_emb=angles())

    assert y.shape == x.shape
    assert not any(grad.any() for grad in grads)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("error", "message", "options", "given"),
    [
        (ArgumentError, "num_gqa_groups is 3", {"num_gqa_groups": 3}, {}),
        (ArgumentError, "multiple of tp_size", {"tp_size": 7, "set_parallel_mode": True}, {}),
        (ArgumentError, "hidden_dropout is 1.5", {"hidden_dropout": 1.5}, {}),
        (ArgumentError, "layer_number is 0", {"layer_number": 0}, {}),
        (ArgumentError, "qk_norm_type is 'rms'", {"qk_norm_type": "rms"}, {}),
        (ArgumentError, "excludes", {"parallel_attention_mlp": True, "output_layernorm": True}, {}),
        (ArgumentTypeError, "unknown argument 'dropout'", {"dropout": 0.1, "ub_tp_comm_overlap": False}, {}),
        (ArgumentTypeError, "encoder_output is a NoneType", {"layer_type": "decoder"}, {}),
        (ArgumentError, "encoder_output is given", {}, {"encoder_output": torch.ones(5, 2, HIDDEN)}),
        (ShapeError, r"hidden_states has shape \[5, 2, 32\], expected \[t, 32\]", {"attn_input_format": "thd"}, {}),
        (ShapeError, "rotary_pos_emb has shape", {}, {"rotary_pos_emb": (torch.ones(2, 5, 8),) * 2}),
    ],
)
def test_bad_arguments_are_named(error, message, options, given):
    with pytest.raises(error, match=message):
        block(**options)(torch.ones(5, 2, HIDDEN), **given)
