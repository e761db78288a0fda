"""Rotary embeddings against a copy and the plain formula, and attention against PyTorch's with a square mask."""

import torch
import torch.nn.functional as F
from timing import Work, label, race, report
from torch import Tensor

import nybble.pytorch as te
from nybble.pytorch.attention import apply_rotary_pos_emb

ROPE_SHAPES = [(8192, 2, 32, 128), (2048, 1, 16, 64), (4096, 1, 2, 128), (1, 1, 16, 64)]
TOKENS, HEADS, CHANNELS = 2048, 8, 64
LENGTHS = [700, 30, 411, 97, 256, 554]
KINDS = ["causal", "dropout", "window of 256", "a quarter padding", "6 packed sequences"]


def rotations(t: Tensor) -> dict[str, Work]:
    out, freqs = torch.empty_like(t), te.RotaryPositionEmbedding(t.shape[-1]).cpu()(len(t))
    cos, sin = freqs.cos().to(t.dtype), freqs.sin().to(t.dtype)  # the formula gets these for free

    def formula() -> Tensor:
        first, second = t.chunk(2, -1)
        return t * cos + torch.cat([-second, first], -1) * sin

    return {"ours": lambda: apply_rotary_pos_emb(t, freqs), "copy": lambda: out.copy_(t), "formula": formula}


def rope_row(shape: tuple[int, ...]) -> list[str]:
    times = race(rotations(torch.randn(shape).bfloat16()))
    ours = times.pop("ours")
    return [label(shape), f"{ours * 1e6:.0f}", *(f"{seconds / ours:.2f}x" for seconds in times.values())]


def mask_of(kind: str, tokens: int) -> tuple[dict[str, object], Tensor | None]:
    """The layer's options, and the square mask that PyTorch needs in their place."""
    if kind in ("causal", "dropout"):
        return {}, None
    token = torch.arange(tokens)
    causal = token[:, None] >= token
    if kind == "window of 256":
        return {"window_size": (255, 0)}, causal & (token[:, None] - token < 256)
    options: dict[str, object] = {"attn_mask_type": "padding_causal"}
    if kind == "a quarter padding":
        padding = token < tokens // 4
        return options | {"attention_mask": padding[None, None, None]}, causal & ~padding
    totals = (torch.tensor([0, *LENGTHS]).cumsum(0) * tokens // sum(LENGTHS)).int()
    sequence = torch.bucketize(token, totals, right=True)
    options |= {"qkv_format": "thd", "cu_seqlens_q": totals, "cu_seqlens_kv": totals}
    return options, causal & (sequence[:, None] == sequence)


def attention_steps(kind: str, x: Tensor) -> dict[str, Work]:
    """Both passes, on operands like `x`, which is [batch, tokens, heads, channels]. Building a mask is not timed."""
    operands = [x.clone().requires_grad_() for _ in range(3)]
    options, visible = mask_of(kind, x.shape[1])
    dropout = 0.1 if kind == "dropout" else 0.0
    layer = te.DotProductAttention(*x.shape[2:], attention_dropout=dropout, qkv_format="bshd")

    def ours() -> Tensor:
        return layer(*(x[0] if options.get("qkv_format") == "thd" else x for x in operands), **options)

    def theirs() -> Tensor:
        heads_first = (x.transpose(1, 2) for x in operands)
        return F.scaled_dot_product_attention(*heads_first, visible, dropout, is_causal=visible is None)

    def step(forward: Work) -> Work:
        return lambda: torch.autograd.grad(forward().sum(), operands)

    return {"ours": step(ours), "theirs": step(theirs)}


def attention_row(kind: str) -> list[str]:
    times = race(attention_steps(kind, torch.randn(1, TOKENS, HEADS, CHANNELS).bfloat16()), seconds=0.1, rounds=3)
    return [kind, f"{times['ours'] * 1e3:.1f}", f"{times['theirs'] / times['ours']:.2f}x"]


def main() -> None:
    columns = ["s x b x h x d", "us", "of a copy", "of the formula"]
    report("Rotary embeddings in bfloat16", columns, map(rope_row, ROPE_SHAPES))
    title = f"Attention forward and backward, {label((TOKENS, HEADS, CHANNELS))}"
    report(title, ["", "ms", "of scaled_dot_product_attention"], map(attention_row, KINDS))


if __name__ == "__main__":
    main()
