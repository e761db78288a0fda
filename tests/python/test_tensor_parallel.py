"""Layers under tensor and sequence parallelism give what one process gives."""

import copy
import math

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpus import ONE_GPU
from shared_layers import assert_matches, assert_near, calls_of, every_precision, paired, precision, share_of
from support import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe
from nybble.errors import ArgumentError, ShapeError

pytestmark = pytest.mark.cpu_only
both_ways = pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])


def shared(sequence=False):
    return {"tp_group": dist.group.WORLD, "sequence_parallel": sequence}


def linears(size, mode, sequence, width=128, kind=te.Linear, **options):
    """Both layers, and where the parallel one's input and output are split."""
    sizes, outside = (48, width * size) if mode == "column" else (width * size, 48), 0 if sequence else None
    layers = paired(kind(*sizes, **options), kind(*sizes, parallel_mode=mode, **shared(sequence), **options))
    return *layers, (outside, -1) if mode == "column" else (-1, outside)


def tokens(*shape):
    return torch.randn(shape) * torch.rand(shape[0], *[1] * (len(shape) - 1)) * torch.rand(shape[-1])


def _linear(rank, size, mode, sequence):
    for chosen in every_precision():
        whole, parallel, split = linears(size, mode, sequence)
        for rows in (64, 3) if sequence else (5, 5):  # 128 tokens a rank hold whole blocks, and 6 do not
            assert_matches(whole, parallel, tokens(rows * size, 2, whole.in_features), split, chosen)


@both_ways
@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_linear_layers_match_one_process(size, mode, sequence):
    ranks.run(size, _linear, mode, sequence)


def _on_a_gpu(rank, size, gpu):
    with gpu.active():
        for mode in ("column", "row"):
            whole, parallel, split = linears(size, mode, True, 32)
            assert_matches(whole, parallel, tokens(32 * size, whole.in_features), split, recipe.Float8CurrentScaling())


@pytest.mark.thorough
@pytest.mark.parametrize("gpu", [gpu for gpu in ONE_GPU if gpu.is_emulated], ids=str)
def test_gathered_tokens_reach_a_gpus_products(gpu):
    ranks.run(2, _on_a_gpu, gpu)


def _options(rank, size, mode):
    rows = recipe.NVFP4BlockScaling(disable_stochastic_rounding=True, row_scaled_activation=True)
    overrides = [recipe.Float8CurrentScaling(backward_override=kind) for kind in ("dequantized", "high_precision")]
    for chosen in (rows, *overrides):
        whole, parallel, split = linears(size, mode, True, 32)
        assert_matches(whole, parallel, tokens(32 * size, whole.in_features), split, chosen)

    chosen, x = recipe.MXFP8BlockScaling(), tokens(32 * size, whole.in_features)
    for first in (True, False):
        assert_matches(whole, parallel, x, split, recipe.Float8CurrentScaling(), is_first_microbatch=first)
    assert_matches(whole, parallel, x[:0], split, chosen)
    assert_matches(whole, parallel, x, split, chosen, call=lambda x: checkpoint(parallel, x, use_reentrant=False))
    with te.quantized_model_init(recipe=chosen):
        whole, parallel, split = linears(size, mode, True, 32)
    assert_matches(whole, parallel, x, split, chosen)

    layers = linears(size, mode, True, 32, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)[:2]
    for layer, inp in zip(layers, (x, share_of(x, split[0])), strict=True):
        layer.weight.main_grad = torch.ones_like(layer.weight)
        with precision(chosen):
            layer(inp).sum().backward()
        layer.backward_dw()
    assert_near(layers[1].weight.main_grad, share_of(layers[0].weight.main_grad, int(mode == "row")), 1e-5, "main_grad")


@pytest.mark.parametrize("mode", ["column", "row"])
def test_options_hold_under_sequence_parallelism(mode):
    ranks.run(2, _options, mode)


def _gathered_bytes(rank, size):
    layer = te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16, set_parallel_mode=True, **shared(True))
    x, sent = torch.randn(128, 256, dtype=torch.bfloat16, requires_grad=True), []
    for chosen in (None, recipe.Float8CurrentScaling(), recipe.MXFP8BlockScaling(), recipe.NVFP4BlockScaling()):
        with calls_of("all_gather_single") as gather, precision(chosen):
            layer(x).sum().backward()
        sent.append(round(sum(call.args[1].nbytes for call in gather.call_args_list) / x.numel(), 2))
    return sent


def test_tokens_are_gathered_quantized():
    # The input crosses in both passes. The gradient crosses once, or once for each copy if those differ.
    assert ranks.run(2, _gathered_bytes)[0] == [3 * 2, 3 * 1, round(4 * 33 / 32, 2), 4 * 9 / 16]


def _noise(rank, size):
    whole, parallel, split = linears(size, "row", True, 32)
    x = tokens(32 * size, whole.in_features)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(whole, parallel, x, split, recipe.Float8CurrentScaling(), tolerance=0.01)
    assert_matches(whole, parallel, x, split, recipe.NVFP4BlockScaling(), tolerance=0.3)

    x = torch.ones(32 * size, 32, requires_grad=True)
    with precision(recipe.NVFP4BlockScaling()):
        parallel(x).backward(torch.randn(32, 48))  # every rank has the same seed and the same gradient
    assert not torch.equal(*x.grad.chunk(2))


def test_autocast_holds_and_each_rank_rounds_with_its_own_bits():
    ranks.run(2, _noise)


def _poison(rank, size):
    for chosen in every_precision():
        _, parallel, _ = linears(size, "column", True)
        x = torch.ones(128, 48)
        x[0, 0] = math.nan if rank == 1 else 1
        with precision(chosen):
            assert parallel(x)[128].isnan().all()


def test_a_nan_on_one_rank_reaches_all():
    ranks.run(2, _poison)


def _fused(rank, size, sequence):
    outside = 0 if sequence else None
    for chosen in (None, recipe.Float8CurrentScaling(), recipe.MXFP8BlockScaling()):
        x = tokens(32 * size, 48)
        parts = {"parameters_split": {"a": 32 * size, "b": 64 * size}}
        whole, parallel, _ = linears(size, "column", sequence, 96, te.LayerNormLinear, **parts)
        joined = lambda x: torch.cat([share_of(part, -1) for part in whole(x).split([32 * size, 64 * size], -1)], -1)  # noqa: B023, E731
        with precision(chosen):
            assert_near(parallel(share_of(x, outside)), joined(x), 1e-5, "parameters_split")
        whole, parallel, split = linears(size, "column", sequence, 32, te.LayerNormLinear, normalization="RMSNorm")
        assert_matches(whole, parallel, x, split, chosen)
        for activation in ("gelu", "swiglu"):
            whole = te.LayerNormMLP(48, 32 * size, activation=activation)
            parallel = te.LayerNormMLP(48, 32 * size, activation=activation, set_parallel_mode=True, **shared(sequence))
            gated = activation == "swiglu"
            assert_matches(*paired(whole, parallel, gated), x, (outside, outside), chosen, gated=gated)

    returns = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    whole, parallel, _ = linears(size, "column", sequence, 32, te.LayerNormLinear, **returns)
    assert_same(parallel(share_of(x, outside))[1], whole(x)[1])


@both_ways
def test_fused_layers_match_one_process(sequence):
    ranks.run(3, _fused, sequence)


def _blocks(rank, size, sequence):
    x, outside = torch.randn(16 * size, 2, 64), 0 if sequence else None
    angles = te.RotaryPositionEmbedding(32)(len(x))
    cases = [
        ({"fuse_qkv_params": True, "num_gqa_groups": size, "qk_norm_type": "RMSNorm"}, {"rotary_pos_emb": angles}),
        ({"output_layernorm": True, "softmax_type": "learnable", "bias": False}, {"core_attention_bias_type": "alibi"}),
        ({"apply_residual_connection_post_layernorm": True, "attn_input_format": "bshd", "bias": False}, {}),
    ]
    for options, arguments in cases:
        options |= {"kv_channels": 32, "hidden_dropout": 0, "attention_dropout": 0}
        whole = te.TransformerLayer(64, 32 * size, 2 * size, **options)
        late = {"tp_size": size, "sequence_parallel": sequence, "set_parallel_mode": True, "device": "meta"}
        parallel = te.TransformerLayer(64, 32 * size, 2 * size, **options, **late)
        parallel.reset_parameters()
        parallel.set_tensor_parallel_group(dist.group.WORLD)
        assert_matches(*paired(whole, parallel), x, (outside, outside), tolerance=1e-4, **arguments)
    # A sum in another order can move a later value across a rounding boundary. Other scales would give 5%.
    assert_matches(whole, parallel, x, (outside, outside), recipe.Float8CurrentScaling(), tolerance=0.02)

    whole = te.MultiheadAttention(64, size, 32, 0, attention_type="cross", attn_mask_type="no_mask", bias=False)
    parallel = te.MultiheadAttention(
        64, size, 32, 0, attention_type="cross", attn_mask_type="no_mask", bias=False, set_parallel_mode=True,
        **shared(sequence),
    )  # fmt: skip
    paired(whole, parallel)
    actual = copy.deepcopy(parallel)(share_of(x, outside), encoder_output=share_of(-x, outside), rotary_pos_emb=angles)
    assert_near(actual, share_of(whole(x, encoder_output=-x, rotary_pos_emb=angles), outside), 1e-5, "cross attention")


@both_ways
@pytest.mark.parametrize("size", [2, 4])
def test_transformer_layers_match_one_process(size, sequence):
    ranks.run(size, _blocks, sequence)


def _operations(rank, size):
    def mlp(first, last, **options):
        up = te.ops.Linear(48, 32 * size, tensor_parallel_mode=first, **options)
        return te.ops.Sequential(up, te.ops.GELU(), te.ops.Linear(32 * size, 48, tensor_parallel_mode=last, **options))

    whole, parallel = mlp(None, None), mlp("column", "row", sequence_parallel=True)
    assert_matches(*paired(whole, parallel), tokens(8 * size, 48), (0, 0), recipe.Float8CurrentScaling())
    state = parallel.state_dict()
    with te.as_dtensors(state, parallel):
        assert_same(state["0.basic_ops.1.bias"].full_tensor(), whole[0].bias)

    cases = [
        (te.ops.AllReduce(), [3, 30], [1 + rank, 2 + rank]),
        (te.ops.AllGather(dist.group.WORLD), [1, 10, 2, 20], [3 + 4 * rank, 5 + 4 * rank]),
        (te.ops.ReduceScatter(), [[3, 30][rank]], [1, 2]),
    ]
    for operation, values, gradient in cases:
        for function in (copy.deepcopy(operation), torch.compile(operation, fullgraph=True, backend="aot_eager")):
            x = (torch.tensor([1.0, 10.0]) * (rank + 1)).requires_grad_()
            y = function(x)
            y.backward(torch.arange(len(y)) + 1.0 + rank)
            assert (y.tolist(), x.grad.tolist()) == (values, gradient)


def test_operations_match_one_process():
    ranks.run(2, _operations)


def _compiled(rank, size):
    parallel = te.LayerNormMLP(48, 32 * size, set_parallel_mode=True, **shared(True))
    whole, compiled = te.LayerNormMLP(48, 32 * size), torch.compile(parallel, fullgraph=True, backend="aot_eager")
    paired(whole, parallel)
    for chosen, rows in ((None, 32), (recipe.MXFP8BlockScaling(), 32), (recipe.MXFP8BlockScaling(), 5)):
        assert_matches(whole, parallel, tokens(rows * size, 48), (0, 0), chosen, call=compiled)
    assert copy.deepcopy(parallel).to("meta")(torch.empty(3, 48, device="meta")).shape == (3, 48)


def test_parallel_layers_compile():
    ranks.run(2, _compiled)


def _dtensors(rank, size):
    whole = te.convert(torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.Linear(40, 24)))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (size,)), plan)
    x = tokens(6, 24)
    for chosen in (None, recipe.Float8CurrentScaling(), recipe.Float8RowScaling()):
        results = []
        for model in (whole, parallel):
            inp = x.clone().requires_grad_()
            with precision(chosen):
                y = model(inp)
            results.append([y, *torch.autograd.grad(y, [inp, *model.parameters()], x)])
        for expected, actual in zip(*results, strict=True):
            assert_near(actual.full_tensor() if hasattr(actual, "placements") else actual, expected, 1e-5, chosen)


def test_converted_layers_take_dtensors_with_uneven_shards():
    ranks.run(3, _dtensors)


def _loss(rank, size):
    logits, target = torch.randn(3, 5, 37 * size) * 4, torch.randint(37 * size, (3, 5))
    target[0, :3] = torch.tensor([-100, 0, 37 * size - 1])
    compiled = torch.compile(te.parallel_cross_entropy, fullgraph=True, backend="aot_eager")
    for smoothing, mean in ((0.0, False), (0.2, False), (0.2, True)):
        whole, own = logits.double().requires_grad_(), share_of(logits, -1).requires_grad_()
        reduction = "mean" if mean else "none"
        expected = F.cross_entropy(whole.transpose(1, 2), target, reduction=reduction, label_smoothing=smoothing)
        function = compiled if mean and size == 2 else te.parallel_cross_entropy
        actual = function(own, target, smoothing, mean, dist.group.WORLD)
        weights = torch.rand_like(actual)
        torch.autograd.backward([expected, actual], [weights.double(), weights])
        torch.testing.assert_close(actual, expected.float())
        torch.testing.assert_close(own.grad, share_of(whole.grad, -1).float())
    with pytest.raises(ArgumentError, match=f"a target is {37 * size}"):
        te.parallel_cross_entropy(own, target.fill_(37 * size), dist_process_group=dist.group.WORLD)


@pytest.mark.parametrize("size", [2, 3])
def test_cross_entropy_over_a_group_matches_pytorch(size):
    ranks.run(size, _loss)


def _refusals(rank, size):
    with pytest.raises(ShapeError, match="first dimension that 2 ranks can share"):
        te.Linear(8, 8, parallel_mode="row", **shared(True))(torch.ones(3, 4))
    with pytest.raises(ArgumentError, match="tp_group has 2 ranks, expected tp_size, 4"):
        te.Linear(8, 8, parallel_mode="row", tp_size=4).set_tensor_parallel_group(dist.group.WORLD)
    with pytest.raises(ArgumentError, match="reduce_amax=True"), precision(recipe.DelayedScaling(reduce_amax=False)):
        te.Linear(8, 8, parallel_mode="column", **shared(True))(torch.ones(3, 8))


def test_bad_arguments_are_refused_on_every_rank():
    ranks.run(2, _refusals)
    with pytest.raises(ArgumentError, match="call set_tensor_parallel_group"):
        te.Linear(8, 8, tp_size=2, parallel_mode="column")(torch.ones(8))
    with pytest.raises(ArgumentError, match="bias is True"):
        te.GroupedLinear(2, 8, 8, tp_size=2, parallel_mode="row")


def test_grouped_layers_are_shared_out_and_never_communicate():
    layer = te.GroupedLinear(2, 8, 6, tp_size=2, parallel_mode="row", bias=False)
    assert (layer.weight1.shape, layer.weight1.partition_dim) == ((6, 4), 1)
    assert_same(layer(torch.eye(4), [0, 4]), layer.weight1.T)
