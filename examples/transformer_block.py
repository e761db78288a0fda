"""Trains two Llama-style blocks in MXFP8 to continue sequences that count, and then decodes with a KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nybble.pytorch as te
from nybble import recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, CONTEXT = 16, 24
HIDDEN, HEADS, GROUPS = 64, 4, 2


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.angles = te.RotaryPositionEmbedding(HIDDEN // HEADS)
        self.blocks = nn.ModuleList(
            te.TransformerLayer(
                HIDDEN,
                4 * HIDDEN,
                HEADS,
                GROUPS,
                hidden_dropout=0,
                attention_dropout=0,
                layer_number=number,
                fuse_qkv_params=True,
                bias=False,
                activation="swiglu",
                normalization="RMSNorm",
                attn_input_format="bshd",
            )
            for number in (1, 2)
        )
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens: Tensor, cache: te.InferenceParams | None = None) -> Tensor:
        x, angles = self.embedding(tokens), self.angles(CONTEXT)
        mask_type = "causal" if cache is None else "padding_causal"
        for block in self.blocks:
            x = block(x, self_attn_mask_type=mask_type, rotary_pos_emb=angles, inference_params=cache)
        return self.head(x)


def counting(batch: int) -> Tensor:
    """Each row has its own stride, which only attention to earlier tokens can reveal."""
    starts, strides = torch.randint(VOCABULARY, (batch, 1)), torch.randint(1, 4, (batch, 1))
    return ((starts + strides * torch.arange(CONTEXT)) % VOCABULARY).to(DEVICE)


def train(model: Model, steps: int = 150) -> None:
    optimizer = te.optimizers.FusedAdam(model.parameters(), lr=5e-3)
    for step in range(steps):
        tokens = counting(16)
        with te.autocast(recipe=recipe.MXFP8BlockScaling()):
            logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")


@torch.inference_mode()
def generate(model: Model, prompt: list[int], count: int) -> list[int]:
    cache = te.InferenceParams(1, CONTEXT, GROUPS, HIDDEN // HEADS, torch.float32)
    tokens, new = list(prompt), prompt
    for _ in range(count):
        cache.pre_step({"the one sequence": len(new)})
        new = [int(model(torch.tensor([new], device=DEVICE), cache)[0, -1].argmax())]
        tokens += new
    return tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model().to(DEVICE)
    train(model)
    print(generate(model, [1, 4, 7, 10], count=6))
