"""Makes the samples in checkpoints/ with the real writers, which need not be installed to run the tests.

    python make_checkpoints.py llmcompressor|modelopt FOLDER

Each sample has `expected.safetensors`: the logits that the writer's own simulation of the quantized model gives.
Those here come from llmcompressor 0.15.0 with compressed-tensors 0.20.1, and from nvidia-modelopt 0.49.0.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(3, 27, 2).view(2, 6)
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32
    ),
}


def new_model(family):
    torch.manual_seed(0)
    config = CONFIGS[family]()
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    return model, torch.randint(32, (8, 16))


def with_llmcompressor(family, scheme, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, calibration = new_model(family)
    model.save_pretrained(source := tempfile.mkdtemp())
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    batches = torch.utils.data.DataLoader([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in calibration])
    group = preset_name_to_scheme(scheme, ["Linear"])
    if scheme == "FP8_BLOCK":  # so that the sample can be small
        group.weights.block_structure, group.input_activations.group_size = [32, 32], 32
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head", "re:.*mlp.gate$"])
    oneshot(model=model, processor=transformers.ByT5Tokenizer(), recipe=recipe, dataset=batches, pipeline="basic")
    logits = model(TOKENS).logits
    model.save_pretrained(folder, save_compressed=True)
    return logits


def with_modelopt(family, scheme, folder):
    vars(torch.jit).setdefault("script", lambda function: function)  # recent versions of PyTorch lack it
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def simulate_nvfp4(x, block_size, amax, *_):  # its kernel needs a GPU, but its class of tensors does not
        q, scales, global_scale = NVFP4QTensor.quantize(x, block_size, weights_scaling_factor_2=amax.float() / 2688)
        return q.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block_size})

    mtq.tensor_quant.dynamic_block_quantize_op = simulate_nvfp4
    model, calibration = new_model(family)
    mtq.quantize(model, getattr(mtq, f"{scheme}_CFG"), lambda model: model(calibration))
    for parent in model.modules() if "NVFP4" in scheme else ():  # the export gives fused layers one global scale
        for names in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
            quantizers = [getattr(parent, name).weight_quantizer for name in names if hasattr(parent, name)]
            for quantizer in quantizers:
                quantizer.amax = max(other.amax for other in quantizers)
    logits = model(TOKENS).logits
    export_hf_checkpoint(model, export_dir=folder)
    return logits


WRITERS = {
    "llmcompressor": (
        with_llmcompressor,
        [
            "llama-FP8",
            "llama-FP8_DYNAMIC",
            "llama-FP8_BLOCK",
            "llama-MXFP4",
            "llama-MXFP8",
            "llama-NVFP4",
            "qwen3_moe-NVFP4",
        ],
    ),
    "modelopt": (
        with_modelopt,
        ["llama-FP8_DEFAULT", "llama-FP8_PER_CHANNEL_PER_TOKEN", "llama-NVFP4_DEFAULT", "qwen3_moe-NVFP4_DEFAULT"],
    ),
}

if __name__ == "__main__":
    write, samples = WRITERS[sys.argv[1]]
    for sample in samples:
        folder = Path(sys.argv[2], f"{sys.argv[1]}-{sample}".lower())
        with torch.no_grad():
            logits = write(*sample.split("-"), folder)
        save_file({"tokens": TOKENS, "logits": logits}, folder / "expected.safetensors")
        for file in folder.iterdir():
            if file.suffix != ".safetensors" and file.name not in ("config.json", "hf_quant_config.json"):
                file.unlink()
