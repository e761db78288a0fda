"""Trains the demo's GPT with a gated activation of our own, beside the built-in SwiGLU.

The gate is one line of Python. Both of its passes run inside the quantizer, as SwiGLU's do.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from corpus import Corpus, load_corpus
from gpt import GPT, Block
from optimization import has_fast_bf16, run_steps
from torch import Tensor, nn
from train_gpt import BATCH, CONTEXT, LEARNING_RATE

import nybble.pytorch as te
from nybble import jit, recipe


@jit.function
def soft_capped_gate(gate: jit.Value, x: jit.Value) -> jit.Value:
    """SwiGLU with its linear half squashed into (-8, 8), which tames the outliers that a block's scale must cover."""
    return jit.silu(gate) * (8 * jit.tanh(x * 0.125))


class GatedBlock(nn.Module):
    """A block's attention, and a gated perceptron with as many weights as the block's own."""

    def __init__(self, block: Block, activation: str | jit.Function) -> None:
        super().__init__()
        self.heads, self.norm, self.qkv, self.out = block.heads, block.attention_norm, block.qkv, block.out
        width = block.out.in_features
        self.mlp = te.LayerNormMLP(width, 8 * width // 3, bias=False, activation=activation, device="cpu")

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(activation: str | jit.Function, corpus: Corpus, steps: int, device: torch.device) -> str:
    torch.manual_seed(0)
    model = GPT(CONTEXT)
    model.blocks = nn.ModuleList(GatedBlock(block, activation) for block in model.blocks)
    te.convert(model.to(device).blocks)
    bf16 = has_fast_bf16(device.type)

    def loss_of(windows: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16), te.autocast(recipe=recipe.MXFP8BlockScaling()):
            return model(windows.to(device, torch.long))

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    batches = torch.randint(len(corpus.training), (steps, BATCH))
    losses, seconds = run_steps(loss_of, optimizer, (corpus.training[batch] for batch in batches), steps)
    with torch.no_grad():
        held_out = loss_of(corpus.held_out[: 4 * BATCH]).item()
    speed = BATCH * CONTEXT / seconds
    return f"first loss {losses[0]:.3f}, last {losses[-1]:.3f}, held out {held_out:.3f}; {speed:,.0f} tokens/s"


def main(
    steps: Annotated[int, typer.Option(min=1, help="Of each run.")] = 200,
    device: Annotated[str, typer.Option(help="A PyTorch device.")] = "cpu",
) -> None:
    """Trains a small GPT in MXFP8, with SwiGLU and then with a gate that is written in Python."""
    corpus = load_corpus(None, CONTEXT)
    for name, activation in {"swiglu": "swiglu", "soft_capped_gate": soft_capped_gate}.items():
        print(f"{name:<17}", train(activation, corpus, steps, torch.device(device)))


if __name__ == "__main__":
    typer.run(main)
