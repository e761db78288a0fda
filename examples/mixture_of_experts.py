"""Mixtral's block from nybble's layers, trained for a few steps in MXFP8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nybble.pytorch as te
from nybble import recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class MixtureOfExperts(nn.Module):
    """Each token goes through the `top_k` gated perceptrons that the router scores highest."""

    def __init__(self, hidden: int, ffn_hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(hidden, experts, bias=False, device=DEVICE)  # small and sensitive, so never quantized
        self.gate_and_up = te.GroupedLinear(experts, hidden, 2 * ffn_hidden, bias=False)
        self.down = te.GroupedLinear(experts, ffn_hidden, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        logits = self.router(tokens)
        top = logits.topk(self.top_k)
        routes = torch.zeros_like(logits, dtype=torch.bool).scatter(1, top.indices, True)
        weights = torch.zeros_like(logits).scatter(1, top.indices, top.values.softmax(-1))
        counts = routes.sum(0).tolist()

        rows, row_map = te.moe_permute(tokens, routes, len(tokens) * self.top_k)
        gate, up = self.gate_and_up(rows, counts).chunk(2, -1)
        rows = self.down(F.silu(gate) * up, counts)
        return te.moe_unpermute(rows, row_map, weights, tokens.shape).view_as(x)


class MixtralBlock(nn.Module):
    def __init__(self, hidden: int, ffn_hidden: int, heads: int, groups: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.angles = te.RotaryPositionEmbedding(hidden // heads, rotary_base=1e6)
        self.attention = te.MultiheadAttention(
            hidden,
            heads,
            num_gqa_groups=groups,
            attention_dropout=0,
            input_layernorm=True,
            normalization="RMSNorm",
            bias=False,
            qkv_format="bshd",
        )
        self.norm = te.RMSNorm(hidden)
        self.experts = MixtureOfExperts(hidden, ffn_hidden, experts, top_k)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x, rotary_pos_emb=self.angles(x.shape[1]))
        return x + self.experts(self.norm(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    block = MixtralBlock(hidden=64, ffn_hidden=128, heads=4, groups=2, experts=8, top_k=2)
    optimizer = te.optimizers.FusedAdam(block.parameters(), lr=5e-3)
    for step in range(61):
        x = torch.randn(8, 32, 64, device=DEVICE)
        with te.autocast(recipe=recipe.MXFP8BlockScaling()):
            loss = F.mse_loss(block(x), x.tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:2}: loss {loss.item():.4f}")
