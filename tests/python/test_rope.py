import copy
import math

import pytest
import torch
from gpus import every_gpu, one_gpu
from plain_attention import assert_close, assert_same_function, rotate, totals
from support import DTYPES, assert_same, threads

import nybble.pytorch as te
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention._rotation import split_and_rotate
from nybble.pytorch.attention.rope import apply_rotary_pos_emb

both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def with_gradient(t, freqs, grad, *arguments, **options):
    t = t.detach().requires_grad_()
    y = apply_rotary_pos_emb(t, freqs, *arguments, **options)
    return y.detach(), *torch.autograd.grad(y, t, grad)


@both_pairings
@pytest.mark.parametrize("dtype", DTYPES)
def test_rotation_matches_the_formula(target, dtype, interleaved):
    for channels, turned in [(64, 64), (128, 32), (80, 70), (7, 2), (6, 0)]:
        t = torch.randn(19, 2, 3, channels).to(dtype).requires_grad_()
        freqs = 100 * torch.randn(25, 1, 1, turned)  # a pair's two angles differ

        y = apply_rotary_pos_emb(t, freqs, interleaved=interleaved)

        assert y.dtype == dtype
        assert_same_function(y, rotate(t, freqs[:19], interleaved), [t], 2 * torch.finfo(dtype).eps)


def test_sines_are_accurate_at_any_position(target):
    angles = torch.cat([torch.randn(4096) * 10.0**power for power in range(-3, 7)]).view(-1, 1, 1, 64)
    first_half = (torch.arange(64) < 32).float().expand(len(angles), 1, 1, 64)

    assert_close(apply_rotary_pos_emb(first_half, angles), rotate(first_half, angles), 2.0**-23)


@both_pairings
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("starts", [None, [4, 0, 9]])
def test_each_sequence_counts_from_its_start(layout, starts, interleaved):
    lengths = [5, 0, 3] if layout == "thd" else [5, 5, 5]
    sequences = [torch.randn(length, 2, 16, requires_grad=True) for length in lengths]
    freqs = torch.randn(14, 1, 1, 12)
    join = {"sbhd": lambda xs: torch.stack(xs, 1), "bshd": torch.stack, "thd": torch.cat}[layout]
    given = starts and torch.tensor([*starts, 99])  # as from a KV cache with room for one more

    y = apply_rotary_pos_emb(join(sequences), freqs, layout, given, interleaved, True, totals(lengths))

    pairs = zip(sequences, starts or [0, 0, 0], strict=True)
    assert_same_function(y, join([rotate(x, freqs[i : i + len(x), 0], interleaved) for x, i in pairs]), sequences)


def test_tokens_after_the_last_packed_sequence_pass_through():
    t = torch.randn(9, 2, 8)

    assert_same(apply_rotary_pos_emb(t, torch.randn(3, 1, 1, 8), "thd", cu_seqlens=totals([3, 2]))[5:], t[5:])


def strided_views(dtype=torch.float32):
    yield torch.randn(9, 2, 3, 4, 48).to(dtype)[:, :, 1]
    yield torch.randn(4, 2, 9, 48).to(dtype).permute(2, 1, 0, 3)
    yield torch.randn(9, 2, 4, 96).to(dtype)[..., ::2]
    yield torch.randn(9 * 2 * 4 * 48 + 1).to(dtype)[1:].view(9, 2, 4, 48)
    yield torch.ones((), dtype=dtype).expand(9, 2, 4, 48)


def test_strides_and_threads_change_no_bit():
    freqs = torch.randn(9, 1, 1, 64)[..., ::2]
    for t in strided_views():
        expected = with_gradient(t.contiguous(), freqs.contiguous(), t.contiguous())
        for actual, wanted in zip(with_gradient(t, freqs, t), expected, strict=True):
            assert_same(actual, wanted)
    t, freqs = torch.randn(300, 3, 4, 64), torch.randn(300, 1, 1, 64)
    with threads(1):
        expected = apply_rotary_pos_emb(t, freqs)
    with threads(3):
        assert_same(apply_rotary_pos_emb(t, freqs), expected)


def test_a_nan_stays_in_its_pair_and_no_tokens_work(target):
    t, freqs = torch.ones(3, 1, 1, 8), torch.zeros(3, 1, 1, 8)
    t[0, 0, 0, 1], freqs[1, 0, 0, 2], freqs[2, 0, 0, 3] = math.nan, math.nan, math.inf

    assert apply_rotary_pos_emb(t, freqs)[:, 0, 0].isnan().nonzero().tolist() == [[0, 1], [0, 5], [1, 2], [2, 3]]
    assert with_gradient(t[:0], freqs, t[:0])[1].shape == (0, 1, 1, 8)


@both_pairings
def test_angles_follow_their_definition(interleaved):
    angles = te.RotaryPositionEmbedding(16, 0.5, rotary_base=500, interleaved=interleaved)(6, offset=3)

    pairs = [k // 2 if interleaved else k % 4 for k in range(8)]
    expected = torch.tensor([[position * 500 ** (-2 * k / 8) for k in pairs] for position in range(3, 9)])
    assert_close(angles, expected[:, None, None], 1e-6)


def test_positions_are_interpolated_only_with_both_arguments():
    plain = te.RotaryPositionEmbedding(8)(40)

    assert_same(te.RotaryPositionEmbedding(8, seq_len_interpolation_factor=2)(40), plain)
    assert_close(te.RotaryPositionEmbedding(8, 1.0, 2, 10)(12), plain[:12] / 2)
    assert_close(te.RotaryPositionEmbedding(8, 1.0, 2, 10)(40), plain / 4)


def test_angles_stay_exact_through_casts_copies_and_the_meta_device():
    module = te.RotaryPositionEmbedding(32)
    with torch.device("meta"):
        deferred = te.RotaryPositionEmbedding(32)
        assert apply_rotary_pos_emb(torch.empty(5, 2, 3, 32), deferred(5)).shape == (5, 2, 3, 32)
    deferred.reset_parameters()

    assert list(module.state_dict()) == ["inv_freq"]
    with torch.autocast("cpu"):
        for other in (copy.deepcopy(module).bfloat16(), deferred):
            assert_same(other(5000), module(5000))


def test_packed_rotation_compiles_whole():
    def rotated(t, cu_seqlens):
        return apply_rotary_pos_emb(t, module(8), "thd", cu_seqlens=cu_seqlens)

    module, t = te.RotaryPositionEmbedding(16), torch.randn(8, 2, 16, requires_grad=True)
    compiled = torch.compile(rotated, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 5], [7, 1]):
        assert_same_function(compiled(t, totals(lengths)), rotated(t, totals(lengths)), [t], 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ShapeError, r"freqs has shape \[4, 1, 1, 8\], expected \[5 or more", {"freqs": torch.ones(4, 1, 1, 8)}),
        (ShapeError, "even r up to 8", {"freqs": torch.ones(5, 1, 1, 10)}),
        (ShapeError, "freqs has shape", {"freqs": torch.ones(5, 8)}),
        (ShapeError, "t has shape", {"t": torch.ones(5, 2, 8)}),
        (ArgumentTypeError, "t is torch.int64", {"t": torch.ones(5, 2, 3, 8).long()}),
        (ArgumentError, "freqs requires a gradient", {"freqs": torch.ones(5, 1, 1, 8, requires_grad=True)}),
        (ArgumentError, "tensor_format is 'bhsd'", {"tensor_format": "bhsd"}),
        (ArgumentError, "cu_seqlens is None", {"t": torch.ones(5, 3, 8), "tensor_format": "thd"}),
        (ArgumentError, "position is outside the 5", {"start_positions": torch.tensor([0, 1])}),
        (ArgumentError, "position is outside the 5", {"start_positions": torch.tensor([0, -1])}),
        (ShapeError, r"start_positions has shape \[1\]", {"start_positions": torch.tensor([0])}),
        (ArgumentError, "cp_size is 2", {"cp_size": 2}),
    ],
)
def test_bad_arguments_are_named(error, message, change):
    with pytest.raises(error, match=message):
        apply_rotary_pos_emb(**{"t": torch.ones(5, 2, 3, 8), "freqs": torch.ones(5, 1, 1, 8)} | change)


def assert_cpu_bits(gpu, *arguments, **options):
    expected = with_gradient(*arguments, **options)
    for actual, wanted in zip(gpu.run(with_gradient, *arguments, **options), expected, strict=True):
        assert_same(actual, wanted)


@every_gpu
def test_every_chip_compiles_the_kernel_and_has_the_cpus_bits(gpu):
    freqs = 1000 * torch.randn(9, 1, 1, 32)
    for t in strided_views(torch.bfloat16):
        assert_cpu_bits(gpu, t, freqs, t)


@one_gpu
@pytest.mark.parametrize(("dtype", "turned", "interleaved"), [(torch.float32, 70, False), (torch.float16, 42, True)])
def test_ragged_heads_and_positions_have_the_cpus_bits(gpu, dtype, turned, interleaved):
    t, freqs = torch.randn(3, 13, 5, 75).to(dtype), torch.randn(20, 1, 1, turned)
    packed = t.flatten(0, 1)

    assert_cpu_bits(gpu, t, freqs, t, "bshd", torch.tensor([7, 0, 2]), interleaved)
    assert_cpu_bits(gpu, packed, freqs, packed, "thd", None, interleaved, True, totals([20, 0, 11]))
    outside = gpu.run(apply_rotary_pos_emb, t, freqs, "bshd", torch.tensor([8, 0, 2]), interleaved)
    assert outside.isnan().any(-1).any(-1).nonzero().tolist() == [[0, 12]]


@one_gpu
def test_a_fused_projection_splits_and_joins_as_on_the_cpu(gpu):
    def parts_and_gradient(fused, angles):
        fused = fused.detach().requires_grad_()
        parts = split_and_rotate(fused, [3, 1, 1], [angles, -angles], None, False, False)
        return *parts, *torch.autograd.grad(parts, fused, parts)

    arguments = torch.randn(2, 21, 2, 5, 48).bfloat16(), torch.randn(21, 32)
    for actual, expected in zip(gpu.run(parts_and_gradient, *arguments), parts_and_gradient(*arguments), strict=True):
        assert_same(actual, expected)
