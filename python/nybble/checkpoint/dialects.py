"""Finds a checkpoint's dialect, and reads what its config says of each module."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nybble.checkpoint import compressed_tensors
from nybble.checkpoint.encodings import COMPRESSED_TENSORS, Setting
from nybble.checkpoint.json_files import read_json
from nybble.errors import CheckpointError, NybbleError
from nybble.schemes import Scheme, scheme

SIDE_FILE = "hf_quant_config.json"

Config = Mapping[str, Any]
Names = Sequence[str]

_MODELOPT = {
    "FP8": Setting(scheme("fp8"), scheme("fp8"), is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Setting(scheme("fp8_row"), scheme("fp8_row")),
    "FP8_PB_WO": Setting(scheme("fp8_block2d", rule="exact")),
    "MXFP8": Setting(scheme("mxfp8"), scheme("mxfp8")),
    "NVFP4": Setting(scheme("nvfp4"), scheme("nvfp4"), is_static=True),
    "W4A16_NVFP4": Setting(scheme("nvfp4")),
}
_BLOCK_FP8_FIELDS = {
    "fmt": ("e4m3",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "activation_scheme": ("dynamic", "static"),
}
_QUARK_WEIGHT_AXES = {"per_channel": (None, 0), "per_group": (None, -1, 1)}
_QUARK = {
    ("fp8_e4m3", "per_tensor", None): scheme("fp8"),
    ("fp8_e4m3", "per_channel", None): scheme("fp8_row"),
    ("fp4", "per_group", 32): scheme("mxfp4", rule="even"),
}


_NAMED_FIELDS = {"quant_method", "format", "type", "strategy", "scale_dtype", "activation_scheme", "fmt", "scale_fmt"}
_NAMED_FIELDS |= {"expert_dtype", "dtype", "qscheme", "scale_format", "scale_calculation_mode"}


def _in_usual_case(value: Any, field: str = "") -> Any:
    """A copy of a config, in which "NVFP4" and "nvfp4" are one."""
    if isinstance(value, dict):
        return {name: _in_usual_case(member, name) for name, member in value.items()}
    if isinstance(value, str) and field == "quant_algo":
        return value.upper()
    return value.lower() if isinstance(value, str) and field in _NAMED_FIELDS else value


def _fits(pattern: str, names: Names) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _modelopt(config: Config, names: Names, classes: Names) -> Setting | None:
    excluded = config.get("exclude_modules") or config.get("ignore") or ()
    if any(_fits(pattern, names) or any(f".{pattern}." in f".{name}." for name in names) for pattern in excluded):
        return None
    if config["quant_algo"] == "MIXED_PRECISION":
        layers = config["quantized_layers"]
        holders = (name.rsplit(".", depth)[0] for depth in range(3) for name in names)  # experts are listed as one
        if (holder := next((holder for holder in holders if holder in layers), None)) is None:
            return None
        config = layers[holder]
    if (algorithm := config["quant_algo"]) not in _MODELOPT:
        raise CheckpointError(f"nybble lacks the quant_algo {algorithm!r}; it has {', '.join(_MODELOPT)}")
    if "NVFP4" in algorithm and config.get("group_size") not in (None, 16):
        raise CheckpointError(f"group_size is {config['group_size']}, expected 16")
    return _MODELOPT[algorithm]


def _is_kept(config: Config, names: Names) -> bool:
    """Whether a pattern is the module's name, a parent's or the end of its name."""
    patterns = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return any(_fits(form.format(pattern), names) for pattern in patterns for form in ("{}", "{}.*", "*.{}"))


def _block_fp8(config: Config, names: Names, classes: Names) -> Setting | None:
    if _is_kept(config, names):
        return None
    for key, known in _BLOCK_FP8_FIELDS.items():
        if config.get(key) not in (None, *known):
            raise CheckpointError(f"nybble lacks the {key} {config[key]!r}")
    block = tuple(config.get("weight_block_size") or ())
    weights = scheme("fp8", block=block or "tensor")
    if config.get("expert_dtype") == "fp4" and ".experts." in names[0]:
        weights = scheme("mxfp4")
    if config.get("activation_scheme") == "static":
        return Setting(weights, scheme("fp8"), is_static=True)
    rule = "pow2" if config.get("scale_fmt") == "ue8m0" else "exact"
    return Setting(weights, scheme("fp8", block=(1, block[1]), rule=rule, amax_floor=1e-4) if block else scheme("fp8"))


def _gpt_oss(config: Config, names: Names, classes: Names) -> Setting | None:
    return None if _is_kept(config, names) else Setting(scheme("mxfp4"))


def _quark_scheme(spec: Any) -> Scheme:
    if isinstance(spec, Mapping) and spec.get("symmetric") is not False:
        found = _QUARK.get((spec["dtype"], spec["qscheme"], spec.get("group_size")))
        if found is not None and (found.format == "e4m3" or spec.get("scale_format") == "e8m0"):
            mode = spec.get("scale_calculation_mode") if found.format == "e2m1" else None
            return found.replace(rule={"ceil": "up"}.get(mode, mode)) if mode else found
    raise CheckpointError(f"nybble lacks Quark's {spec}")


def _quark(config: Config, names: Names, classes: Names) -> Setting | None:
    if any(compressed_tensors.precedence(p, names, ()) is not None or _fits(p, names) for p in config["exclude"] or ()):
        return None
    overrides = [own for pattern, own in (config.get("layer_quant_config") or {}).items() if _fits(pattern, names)]
    overrides += [own for kind, own in (config.get("layer_type_quant_config") or {}).items() if kind in classes]
    layer = overrides[0] if overrides else config["global_quant_config"]
    is_cached = any(_fits(pattern, names) for pattern in (config.get("export") or {}).get("kv_cache_group") or ())
    if layer.get("bias") or (layer.get("output_tensors") and not is_cached):
        raise CheckpointError("nybble lacks Quark's quantized bias and output_tensors")
    weights, inputs = _quark_scheme(layer["weight"]), layer.get("input_tensors")
    axis, span = layer["weight"].get("ch_axis"), layer["weight"]["qscheme"]
    if span in _QUARK_WEIGHT_AXES and axis not in _QUARK_WEIGHT_AXES[span]:
        raise CheckpointError(f"nybble lacks Quark's {span} weights with ch_axis {axis}")
    return Setting(weights, _quark_scheme(inputs), not inputs["is_dynamic"]) if inputs else Setting(weights)


_READERS: dict[str, Callable[[Config, Names, Names], Setting | None]] = {
    COMPRESSED_TENSORS: compressed_tensors.setting_for,
    "modelopt": _modelopt,
    "fp8": _block_fp8,
    "mxfp4": _gpt_oss,
    "quark": _quark,
}


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How a checkpoint says that it is quantized.

    Attributes:
        dialect: None if it does not.
        main: The `quantization_config` in its `config.json`.
        side: Its `hf_quant_config.json`.
    """

    dialect: str | None
    main: dict[str, Any] | None
    side: dict[str, Any] | None
    _config: Config

    @classmethod
    def take_from(cls, config: dict[str, Any], folder: Path) -> Quantization:
        """Removes it from `config`, the content of `config.json`."""
        holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
        main = next(filter(None, [holder.pop("quantization_config", None) for holder in holders]), None)
        side = read_json(folder / SIDE_FILE) if (folder / SIDE_FILE).exists() else None
        if main is None and side is None:
            return cls(None, None, None, {})
        inner = (side or {}).get("quantization", side) or {}
        if not isinstance(main or {}, dict) or not isinstance(inner, dict):
            raise CheckpointError(f"{folder}: the quantization config is {main or inner!r}, expected an object")
        merged = _in_usual_case({"expert_dtype": config.get("expert_dtype"), "exclude": None, **inner, **(main or {})})
        dialect = "modelopt" if "quant_algo" in merged else merged.get("quant_method")
        if not isinstance(dialect, str) or dialect not in _READERS:
            raise CheckpointError(f"{folder}: quant_method is {dialect!r}, expected one of {', '.join(_READERS)}")
        return cls(dialect, main, side, merged)

    def setting_for(self, tensor: str, names: Names, classes: Names) -> Setting:
        """For the module that holds the packed `tensor`. Its names are the file's, and then the model's."""
        if self.dialect is None:
            raise CheckpointError(f"{tensor} is quantized, but config.json has no quantization_config")
        try:
            # A pattern that was meant for the file's names can catch one of the model's by chance.
            read = _READERS[self.dialect]
            setting = read(self._config, names, classes) or read(self._config, names[:1], classes)
        except NybbleError as error:
            raise CheckpointError(f"{tensor}: {error}") from None
        except (LookupError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
            raise CheckpointError(f"{tensor}: the {self.dialect} config is malformed: {error!r}") from error
        if setting is None:
            raise CheckpointError(f"{tensor} is quantized, but the config says that {names[0]} is not")
        return setting
