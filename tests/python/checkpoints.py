"""Tiny models, and writers of each dialect in plain PyTorch that share nothing with nybble."""

import copy
import functools
import json
import math
import re

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TOKENS = torch.arange(3, 51, 2).view(2, 12)
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
SIZES |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **MOE),
    "gpt_oss": lambda: transformers.GptOssConfig(**SIZES, **MOE),
    "llama4": lambda: transformers.Llama4TextConfig(**SIZES, **MOE, intermediate_size_mlp=96),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=64, n_embd=64, n_layer=1, n_head=2, n_positions=32, bos_token_id=1, eos_token_id=1
    ),
}


@functools.cache
def _model(family):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]()).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
        return model


def tiny_model(family):
    return copy.deepcopy(_model(family))


def blockwise(x, rows, columns):
    """The amax of each block, and a function that gives each element its block's entry."""
    rows, columns = rows or x.shape[-2], columns or x.shape[-1]
    padded = F.pad(x.abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    amax = padded.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    return amax, lambda s: s.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., : x.shape[-2], : x.shape[-1]
    ]


def to_fp4(x):
    """Packed codes and their values. Ties go to the even code."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[(x.abs().clamp(max=6)[..., None] - E2M1[order]).abs().argmin(-1)]
    signed = (codes + 8 * (x < 0)).to(torch.uint8)
    return signed[..., ::2] | signed[..., 1::2] << 4, E2M1[codes] * x.sign()


def fp8(w, rows=0, columns=0, dtype=torch.float32, powers=False):
    amax, spread = blockwise(w, rows, columns)
    scales = (2 ** (amax / 448).log2().ceil() if powers else amax / 448).to(dtype)
    codes = (w / spread(scales)).clamp(-448, 448).to(E4M3)
    return codes, scales, codes.float() * spread(scales)


def mxfp4(w):
    amax, spread = blockwise(w, 1, 32)
    exponents = amax.log2().floor() - 2 + (amax / 2 ** amax.log2().floor() >= 1.75)
    codes, values = to_fp4(w / spread(2**exponents))
    return codes, (exponents + 127).to(torch.uint8), values * spread(2**exponents)


def nvfp4(w, multiplier):
    amax, spread = blockwise(w, 1, 16)
    scales = (amax / 6 / multiplier).clamp(max=448).to(E4M3)
    codes, values = to_fp4((w / spread(scales.float() * multiplier)).nan_to_num())
    return codes, scales, values * spread(scales.float() * multiplier)


def static_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(E4M3).float() * scale


# A writer takes a matrix and the amax of its inputs. It returns tensors, their values, and a rounder of inputs.


def fp8_writer(rows=0, columns=0, scale="weight_scale", shape=None, static=None, inputs=None, **options):
    def write(w, seen):
        codes, scales, values = fp8(w, rows, columns, **options)
        if options.get("powers"):
            scales = scales.to(torch.float8_e8m0fnu)
        tensors = {"weight": codes, scale: scales if shape is None else scales.reshape(shape)}
        if static:
            tensors[static] = torch.tensor(seen / 448).reshape(shape)
            return tensors, values, lambda x: static_fp8(x, seen / 448)
        return tensors, values, lambda x: fp8(x, *inputs, powers=options.get("powers"))[2]

    return write


def block_weights_writer(w, seen):
    codes, scales, values = fp8(w, 128, 128)
    return {"weight": codes, "weight_scale": scales[:, None, :, None]}, values, None


def mxfp8_writer(w, seen):
    codes, scales, values = fp8(w, 1, 32, powers=True)
    tensors = {"weight": codes, "weight_scale": (scales.log2() + 127).to(torch.uint8)}
    return tensors, values, lambda x: fp8(x, 1, 32, powers=True)[2]


def mxfp4_writer(codes_name, scales_name="weight_scale", dtype=torch.uint8, inputs=lambda x: mxfp4(x)[2]):
    def write(w, seen):
        codes, scales, values = mxfp4(w)
        codes = codes.unflatten(-1, (-1, 16)) if codes_name == "blocks" else codes.view(dtype)
        return {codes_name: codes, scales_name: scales}, values, inputs

    return write


def nvfp4_writer(dialect, rounds_inputs=True):
    def write(w, seen):
        amax, seen = w.abs().max(), torch.tensor(seen)
        codes, scales, values = nvfp4(w, amax / 2688)
        if dialect == "ct":
            tensors = {"weight_packed": codes, "weight_global_scale": 2688 / amax.view(1)}
            inputs = {"input_global_scale": 2688 / seen.view(1)}
        else:
            tensors, inputs = {"weight": codes, "weight_scale_2": amax / 2688}, {"input_scale": seen / 2688}
        tensors |= {"weight_scale": scales} | (inputs if rounds_inputs else {})
        return tensors, values, (lambda x: nvfp4(x, seen / 2688)[2]) if rounds_inputs else None

    return write


def ct_group(bits, strategy, inputs=None, targets=("Linear",), **words):
    weights = {"num_bits": bits, "type": "float", "strategy": strategy, **words}
    return {"targets": list(targets), "weights": weights, "input_activations": inputs and weights | inputs}


def ct(format, *groups):
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*\\.(gate|router)$"],
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
    }


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.gate"], **others}


def quark(dynamic, **spec):
    layer = {"weight": spec | {"is_dynamic": False}, "input_tensors": spec | {"is_dynamic": dynamic}}
    return {"quant_method": "quark", "exclude": ["lm_head"], "layer_quant_config": {}, "global_quant_config": layer}


def block_fp8(size, **others):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [size, size], **others}


PER_TOKEN = {"strategy": "token", "dynamic": True}
PER_GROUP = {"strategy": "group", "group_size": 128, "block_structure": None, "dynamic": True}
MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
ROW_WRITER = fp8_writer(1, dtype=torch.bfloat16, inputs=(1, 0))
STATIC_WRITER = fp8_writer(shape=(), static="input_scale")
FLAT_ROW_WRITER = fp8_writer(1, shape=(-1,), inputs=(1, 0))
UE8M0_WRITER = fp8_writer(32, 32, "scale", inputs=(1, 32), powers=True)

# By name: the config, and a writer or writers by pattern.
DIALECTS = {
    "ct-fp8": (
        ct("float-quantized", ct_group(8, "tensor", {"dynamic": False})),
        fp8_writer(shape=(1,), static="input_scale"),
    ),
    "ct-fp8-row": (ct("float-quantized", ct_group(8, "channel", PER_TOKEN)), ROW_WRITER),
    "ct-fp8-block": (
        ct("float-quantized", ct_group(8, "block", PER_GROUP, block_structure=[128, 128])),
        fp8_writer(128, 128, inputs=(1, 128)),
    ),
    "ct-nvfp4": (
        ct("nvfp4-pack-quantized", ct_group(4, "tensor_group", {"dynamic": "local"}, group_size=16)),
        nvfp4_writer("ct"),
    ),
    "ct-nvfp4a16": (ct("nvfp4-pack-quantized", ct_group(4, "tensor_group", group_size=16)), nvfp4_writer("ct", False)),
    "ct-mxfp4": (
        ct("mxfp4-pack-quantized", ct_group(4, "group", {"dynamic": True}, **MX)),
        mxfp4_writer("weight_packed"),
    ),
    "ct-mxfp8": (ct("mxfp8-quantized", ct_group(8, "group", {"dynamic": True}, **MX)), mxfp8_writer),
    "ct-mixed": (
        ct(
            "mixed-precision",
            ct_group(4, "tensor_group", group_size=16) | {"format": "nvfp4-pack-quantized"},
            ct_group(8, "channel", PER_TOKEN, ["re:.*attn\\."]) | {"format": "float-quantized"},
        ),
        {"attn": ROW_WRITER, "": nvfp4_writer("ct", False)},
    ),
    "modelopt-fp8": (modelopt("FP8"), STATIC_WRITER),
    "modelopt-fp8-row": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), FLAT_ROW_WRITER),
    "modelopt-fp8-block": (modelopt("FP8_PB_WO"), block_weights_writer),
    "modelopt-mxfp8": (modelopt("MXFP8"), mxfp8_writer),
    "modelopt-nvfp4": (modelopt("NVFP4"), nvfp4_writer("modelopt")),
    "modelopt-nvfp4a16": (modelopt("W4A16_NVFP4"), nvfp4_writer("modelopt", False)),
    "modelopt-mixed": (
        modelopt(
            "MIXED_PRECISION",
            quantized_layers={"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
            | {f"model.layers.0.mlp.{name}": {"quant_algo": "NVFP4"} for name in ("experts", "up_proj")},
        ),
        {"q_proj": STATIC_WRITER, "experts|up_proj": nvfp4_writer("modelopt")},
    ),
    "deepseek": (block_fp8(64, fmt="e4m3"), fp8_writer(64, 64, "weight_scale_inv", inputs=(1, 64))),
    "deepseek-32": (block_fp8(32), fp8_writer(32, 32, "weight_scale_inv", inputs=(1, 32))),
    "deepseek-fp4": (
        block_fp8(32, scale_fmt="ue8m0", expert_dtype="fp4"),
        {
            "experts": mxfp4_writer("weight", "scale", torch.int8, lambda x: fp8(x, 1, 32, powers=True)[2]),
            "": UE8M0_WRITER,
        },
    ),
    "fp8-static": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        fp8_writer(scale="weight_scale_inv", shape=(), static="activation_scale"),
    ),
    "gpt-oss": (
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        {"experts": mxfp4_writer("blocks", "scales", inputs=None)},
    ),
    "quark-fp8": (quark(False, dtype="fp8_e4m3", qscheme="per_tensor"), STATIC_WRITER),
    "quark-fp8-row": (quark(True, dtype="fp8_e4m3", qscheme="per_channel"), FLAT_ROW_WRITER),
    "quark-mxfp4": (
        quark(
            True, dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0", scale_calculation_mode="even"
        ),
        mxfp4_writer("weight"),
    ),
}


class Files:
    """A quantized checkpoint in memory, and the plain `model` that has its values and, if asked, rounds as it says."""

    def __init__(self, family, dialect, rounds_inputs=False):
        self.model, self.tensors, self.rounders = tiny_model(family), {}, {}
        quantization, writers = DIALECTS[dialect]
        self.config = self.model.config.to_diff_dict() | {"architectures": [type(self.model).__name__]}
        self.config["quantization_config"] = copy.deepcopy(quantization)
        self._writers = writers if isinstance(writers, dict) else {"": writers}
        for name, parameter in self.model.named_parameters():
            self._add(
                name.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else name, parameter.data, family
            )
        if rounds_inputs:
            self.model.set_experts_implementation("eager")
            self.model.forward = _Rounding(self.rounders).around(self.model.forward)

    def _quantize(self, name, w):
        """Leaves the decoded values in `w`. Each matrix has another input scale, and some saturate."""
        write = next(writer for pattern, writer in self._writers.items() if re.search(pattern, name))
        seen = 2 + math.sin(_expert_of(name))
        tensors, values, self.rounders[w.data_ptr()] = write(w, seen)
        w.copy_(values)
        return tensors

    def _add(self, name, w, family):
        stem = name.removesuffix(".weight")
        if not (re.search(r"(_proj|c_attn|c_fc)$", stem) and any(re.search(p, stem) for p in self._writers)):
            self.tensors[name] = w
        elif w.ndim == 2:
            self.tensors |= {f"{stem}.{k}": v for k, v in self._quantize(stem, w.T if family == "gpt2" else w).items()}
        elif family == "mixtral":
            for e, matrix in enumerate(w):
                parts = {"w2": matrix} if "down" in name else dict(zip(("w1", "w3"), matrix.chunk(2), strict=True))
                for part, half in parts.items():
                    self.add_matrix(f"{name.rpartition('.')[0]}.{e}.{part}", half)
        else:
            self._add_stack(name, [self._quantize(name, matrix.T) for matrix in w])

    def add_matrix(self, stem, w):
        self.tensors |= {f"{stem}.{key}": value for key, value in self._quantize(stem, w).items()}

    def _add_stack(self, name, experts):
        for key in experts[0]:
            stack = torch.stack([expert[key] for expert in experts])
            is_transposed = stack.ndim == 3 and key not in ("blocks", "scales")
            self.tensors[name if key == "weight" else f"{name}_{key}"] = stack.mT if is_transposed else stack

    def write(self, folder, shards=1):
        """Names are dealt out in turn, so a weight and its scales lie in different shards."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        places = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(places.values()):
            tensors = {name: x.contiguous().clone() for name, x in self.tensors.items() if places[name] == file}
            save_file(tensors, folder / file, {"format": "pt"})
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return folder


def _expert_of(name):
    return int(found[1]) if (found := re.search(r"experts\.(\d+)", name)) else len(name)


class _Rounding(torch.overrides.TorchFunctionMode):
    """Rounds the input of each `F.linear` whose weight is quantized."""

    def __init__(self, rounders):
        super().__init__()
        self.rounders = rounders

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and (rounder := self.rounders.get(args[1].data_ptr())):
            args = (rounder(args[0].flatten(0, -2)).view_as(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))

    def around(self, forward):
        def rounding_forward(*args, **kwargs):
            with self:
                return forward(*args, **kwargs)

        return rounding_forward


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
