"""Makes the samples of nybble's own formats: `python make_own.py FOLDER`.

A sample is never made again. When a format changes, give it a new version and add a sample of that.
"""

import sys
from pathlib import Path

import torch
from make_checkpoints import CONFIGS, TOKENS
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import nybble
import nybble.pytorch as te
from nybble import recipe


def train_stored_weights(folder):
    """Two steps, after which the layer, its optimizer and the weight's values are saved."""
    chosen = recipe.NVFP4BlockScaling()
    with te.quantized_model_init(recipe=chosen):
        layer = te.Linear(32, 16, params_dtype=torch.bfloat16, device="cpu")
    optimizer = te.optimizers.FusedAdam(layer.parameters(), lr=0.01, weight_decay=0.1, master_weights=True)
    for _ in range(2):
        with te.autocast(recipe=chosen):
            layer(torch.randn(8, 32, dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
    torch.save({"layer": layer.state_dict(), "values": layer.weight.dequantize().detach()}, folder / "stored_v1.pt")
    save_file(layer.state_dict(), folder / "stored_v1.safetensors")
    torch.save(optimizer.state_dict(), folder / "fused_adam_v1.pt")


def pack_a_layer(folder):
    layer, x = torch.nn.Linear(32, 16), torch.randn(8, 32)
    te.quantize_weights(layer, "nvfp4", activations=True, calibration=x)
    torch.save({"layer": layer.state_dict(), "x": x, "y": layer(x).detach()}, folder / "packed_v1.pt")


def export_a_model(folder):
    model = AutoModelForCausalLM.from_config(CONFIGS["llama"]())
    te.quantize_weights(model, {"*": "nvfp4", "*.self_attn": "fp8_row"}).save_pretrained(folder)
    save_file({"tokens": TOKENS, "logits": model(TOKENS).logits.detach()}, folder / "expected.safetensors")
    (folder / "generation_config.json").unlink()


def log_products(folder):
    a, w = torch.randn(4, 32), torch.randn(16, 32)
    with nybble.tuning.log(folder / "gemm_log_v1.jsonl"):
        for weight in (w, w, nybble.quantize(w, "mxfp4")):
            nybble.linear(a, weight)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    samples = Path(sys.argv[1])
    train_stored_weights(samples)
    pack_a_layer(samples)
    export_a_model(samples / "checkpoints" / f"nybble-{nybble.__version__}-llama-mixed")
    log_products(samples)
