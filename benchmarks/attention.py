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


def rope(shape: tuple[int, ...]) -> list[str]:
    t = torch.randn(shape).bfloat16()
    out, freqs = torch.empty_like(t), te.RotaryPositionEmbedding(shape[-1]).cpu()(shape[0])
    cos, sin = freqs.cos().bfloat16(), freqs.sin().bfloat16()  # the formula gets these for free

    def formula() -> Tensor:
        first, second = t.chunk(2, -1)
        return t * cos + torch.cat([-second, first], -1) * sin

    times = race({"ours": lambda: apply_rotary_pos_emb(t, freqs), "copy": lambda: out.copy_(t), "formula": formula})
    ours = times.pop("ours")
    return [label(shape), f"{ours * 1e6:.0f}", *(f"{seconds / ours:.2f}x" for seconds in times.values())]


def attention(name: str, visible: Tensor | None, dropout: float = 0.0, **options: object) -> list[str]:
    """`visible` is what PyTorch needs in place of `options`. Building it is not timed."""
    operands = [torch.randn(1, TOKENS, HEADS, CHANNELS).bfloat16().requires_grad_() for _ in range(3)]
    layer = te.DotProductAttention(HEADS, CHANNELS, attention_dropout=dropout, qkv_format="bshd")

    def ours() -> Tensor:
        return layer(*(x[0] if options.get("qkv_format") == "thd" else x for x in operands), **options)

    def theirs() -> Tensor:
        heads_first = (x.transpose(1, 2) for x in operands)
        return F.scaled_dot_product_attention(*heads_first, visible, dropout, is_causal=visible is None)

    def step(forward: Work) -> Work:
        return lambda: torch.autograd.grad(forward().sum(), operands)

    times = race({"ours": step(ours), "theirs": step(theirs)}, seconds=0.1, rounds=3)
    return [name, f"{times['ours'] * 1e3:.1f}", f"{times['theirs'] / times['ours']:.2f}x"]


def main() -> None:
    report(
        "Rotary embeddings in bfloat16", ["s x b x h x d", "us", "of a copy", "of the formula"], map(rope, ROPE_SHAPES)
    )
    token = torch.arange(TOKENS)
    causal = token[:, None] >= token
    totals = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    sequence = torch.bucketize(token, totals, right=True)
    padded = {"attn_mask_type": "padding_causal", "attention_mask": (token < 512)[None, None, None]}
    packed = {"attn_mask_type": "padding_causal", "qkv_format": "thd", "cu_seqlens_q": totals, "cu_seqlens_kv": totals}
    rows = [
        attention("causal", None),
        attention("dropout", None, 0.1),
        attention("window of 256", causal & (token[:, None] - token < 256), window_size=(255, 0)),
        attention("a quarter padding", causal & (token >= 512), **padded),
        attention("6 packed sequences", causal & (sequence[:, None] == sequence), **packed),
    ]
    title = f"Attention forward and backward, {label((TOKENS, HEADS, CHANNELS))}"
    report(title, ["", "ms", "of scaled_dot_product_attention"], rows)


if __name__ == "__main__":
    main()
