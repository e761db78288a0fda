"""The `quantization_config` of compressed-tensors, read and written."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nybble.checkpoint.encodings import COMPRESSED_TENSORS, Setting, encoding_for
from nybble.errors import CheckpointError
from nybble.schemes import Scheme, scheme

_SCALE_DTYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}
_IDENTITY = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True}


def _arguments(quantized: Scheme, is_input: bool, is_static: bool = True) -> dict[str, Any]:
    """A scheme in the words of compressed-tensors, which do not say how scales were chosen."""
    encoding_for(COMPRESSED_TENSORS, quantized)
    block, has_global = quantized.block, quantized.scale_format == "e4m3"
    words: dict[str, Any] = {"num_bits": 4 if quantized.format == "e2m1" else 8, "type": "float", "symmetric": True}
    if isinstance(block, str):
        words["strategy"] = "tensor" if block == "tensor" else "token" if is_input else "channel"
    elif block[0] == 1:
        words |= {"strategy": "tensor_group" if has_global else "group", "group_size": block[1]}
    else:
        words |= {"strategy": "block", "block_structure": list(block)}
    if quantized.scale_format != "float32":
        if block != (1, 16 if has_global else 32) or (has_global and quantized.global_scope != "tensor"):
            raise CheckpointError(f"{COMPRESSED_TENSORS} has no format for {quantized}")
        words["scale_dtype"] = _SCALE_DTYPES[quantized.scale_format]
    return words | {"dynamic": is_input and (not is_static or ("local" if has_global else False))}


def _scheme(words: Mapping[str, Any], is_input: bool, format: str) -> Scheme:
    """The scheme that `_arguments` describes in these words."""
    given = {key: _DEFAULTS.get(key) if words.get(key) is None else words[key] for key in _IDENTITY}
    if given["group_size"] == -1:
        given |= {"group_size": None, "strategy": "channel"}
    given["strategy"] = given["strategy"] or ("group" if given["group_size"] else "tensor")
    # Its MXFP8 rule moves up where rule "up" does, at a significand of 1.75.
    narrow = [scheme("nvfp4"), scheme("mxfp4", rule="even")]
    if words.get("scale_dtype") == _SCALE_DTYPES["e8m0"] or format.startswith("mxfp8"):
        narrow.append(scheme("mxfp8"))
    blocks = ["tensor", "row", *((rows, 2**n) for n in range(4, 9) for rows in (1, 2**n))]
    for candidate in (*narrow, *(scheme("fp8", block=block) for block in blocks)):
        described = _arguments(candidate, is_input)
        if all(described.get(key) == value for key, value in given.items()):
            return candidate
    raise CheckpointError(f"nybble lacks {'activations' if is_input else 'weights'} quantized as {given}")


def _setting(group: Mapping[str, Any], format: str) -> Setting:
    format, inputs = group.get("format") or format, group.get("input_activations")
    if group.get("output_activations") or not group.get("weights"):
        raise CheckpointError("nybble lacks output_activations, and groups without quantized weights")
    weights = _scheme(group["weights"], False, format)
    if format not in (encoding_for(COMPRESSED_TENSORS, weights).format, "mixed-precision", "naive-quantized"):
        raise CheckpointError(f"the format is {format!r}, which does not hold weights of {dict(group['weights'])}")
    if not inputs:
        return Setting(weights)
    return Setting(weights, _scheme(inputs, True, format), inputs.get("dynamic") is not True)


def precedence(target: str, names: Sequence[str], classes: Sequence[str]) -> int | None:
    """0 if `target` is one of the names, 1 if it is a `re:` pattern that fits one, 2 for a class, else None."""
    if target.startswith("re:"):
        return 1 if any(re.match(target[3:], name) for name in names) else None
    return 0 if target in names else 2 if target in classes else None


def setting_for(config: Mapping[str, Any], names: Sequence[str], classes: Sequence[str]) -> Setting | None:
    """What `config` says of the module with these names and classes."""
    sparsity = config.get("sparsity_config") or {}
    if config.get("transform_config") or sparsity.get("format", "dense") != "dense":
        feature = "transform_config (rotations)" if config.get("transform_config") else "sparsity_config"
        raise CheckpointError(f"nybble lacks {feature}")
    if any(precedence(target, names, classes) is not None for target in config.get("ignore") or ()):
        return None
    # As in compressed-tensors, the later of two groups has a target, and patterns take turns by the alphabet.
    groups = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    ranked = [(rank, target) for target in groups if (rank := precedence(target, names, classes)) is not None]
    return _setting(groups[min(ranked)[1]], config.get("format", "")) if ranked else None


def config_for(settings: Mapping[str, Setting], ignore: Iterable[str], others: Collection[str] = ()) -> dict[str, Any]:
    """The `quantization_config` for these packed modules, by their names in the file.

    Args:
        ignore: Every projection that is not packed, routers too, or else vLLM expects it packed.
        others: Those of the packed modules that are no `Linear`, and so must be named.
    """
    groups: dict[str, dict[str, Any]] = {}
    described: dict[Setting, dict[str, Any]] = {}
    for name, setting in settings.items():
        if setting not in described:
            inputs = setting.activations
            group: dict[str, Any] = {
                "targets": [],
                "format": encoding_for(COMPRESSED_TENSORS, setting.weights).format,
                "weights": _arguments(setting.weights, False),
                "input_activations": inputs and _arguments(inputs, True, setting.is_static),
                "output_activations": None,
            }
            described[setting] = groups.setdefault(repr(group), group)
        described[setting]["targets"].append(name)
    if not groups:
        raise CheckpointError("no module is packed")
    ordered = sorted(groups.values(), key=lambda group: -len(group["targets"]))
    if len(ordered) == 1:  # beside other groups, vLLM would put every layer that it fuses in that of "Linear"
        ordered[0]["targets"] = ["Linear", *(name for name in ordered[0]["targets"] if name in others)]
    formats = {group["format"] for group in ordered}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(ordered)},
        "ignore": list(ignore),
    }
