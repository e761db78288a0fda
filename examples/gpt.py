"""A small GPT over bytes, in plain PyTorch. It knows nothing of nybble: `te.convert` adapts it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 256


def distance_bias(heads: int, context: int) -> Tensor:
    """ALiBi: a causal mask under which each head discounts distant bytes at its own rate."""
    distance = torch.arange(context)[:, None] - torch.arange(context)
    slopes = torch.logspace(0, -5, heads, base=2).view(1, heads, 1, 1)
    return (-slopes * distance).masked_fill(distance < 0, -torch.inf)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*qkv.chunk(3, dim=1), attn_mask=bias)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, context: int, width: int = 384, depth: int = 2, heads: int = 6) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("bias", distance_bias(heads, context), persistent=False)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `windows`, [batch, context + 1], from those before it."""
        x = self.embedding(windows[:, :-1])
        for block in self.blocks:
            x = block(x, self.bias)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
