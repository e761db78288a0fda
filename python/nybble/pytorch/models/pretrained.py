"""`te.from_pretrained`. transformers is imported when it is called."""

from __future__ import annotations

import os
from typing import Any

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.models.packed import round_inputs
from nybble.schemes import SCHEMES, Scheme, scheme

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: bool | str | Scheme = True,
    chip: str | None = None,
    model_class: type | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Opens a Hugging Face checkpoint as a transformers model whose FP8 and FP4 weights stay packed.

    It reads compressed-tensors, ModelOpt, DeepSeek's and Qwen's block FP8, gpt-oss's MXFP4, Quark, and checkpoints that
    are not quantized. A file that is damaged, incomplete or needs what nybble lacks raises `CheckpointError`, a
    `ValueError`, with the tensor's name. `save_pretrained` writes the same dialect.

    Args:
        name_or_path: A folder of safetensors files, or a name on the hub.
        activations: Whether layers round their inputs if the checkpoint says so. False runs any checkpoint with only
            its weights quantized, which is more accurate and needs no input scales. A scheme rounds every
            packed layer's input to it instead: "mxint8" is the fast way to run 4-bit weights on a CPU.
        chip: Holds the weights in this chip's formats, with the same values: "gfx942" has FNUZ.
        model_class: Such as `AutoModelForSequenceClassification`. By default, the class that the config names.
        trust_remote_code: Runs the Python files that come with the model.
        options: `revision`, `token`, `cache_dir`, `local_files_only` and `force_download` go to the hub. `dtype`,
            `attn_implementation`, `generation_config`, `use_kernels`, and `device_map` with its own options go to
            transformers. Any other must be a field of the config, such as `num_labels`.
    """
    check_type("activations", activations, (bool, str, Scheme))
    if isinstance(activations, str) and activations.lower() not in SCHEMES:
        raise ArgumentError(f"activations is {activations!r}, expected True, False or one of: {', '.join(SCHEMES)}")
    inputs = None if isinstance(activations, bool) else scheme(activations)
    check_type("trust_remote_code", trust_remote_code, bool)
    if model_class is not None and not (
        hasattr(model_class, "_model_mapping") or hasattr(model_class, "save_pretrained")
    ):
        raise ArgumentError(f"from_pretrained: model_class is {model_class!r}, expected a class of transformers")
    to_fnuz = chip is not None and scheme("fp8").on(chip) != scheme("fp8")
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    try:
        from nybble.checkpoint.loading import load
        from nybble.checkpoint.reader import locate
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"from_pretrained needs `pip install 'nybble[models]'`: {error}") from error

    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    folder = locate(name_or_path, code=trust_remote_code, **hub_options)
    model = load(folder, model_class, activations is True, to_fnuz, trust_remote_code, **options)
    if inputs is not None:
        round_inputs(model, inputs)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    return model
