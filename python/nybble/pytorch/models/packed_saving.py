"""Keeps transformers from saving a packed layer's buffers in a folder that nothing opens."""

from __future__ import annotations

import functools
import sys
from typing import Any


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Writes compressed-tensors."""
    from nybble.checkpoint import export

    export.save_pretrained(model, *args, **kwargs)


def watch_saving(layer_class: type) -> None:
    """A module cannot find its parents, so their base class looks for layers of this class when it saves. Other models
    are saved as before."""
    if (module := sys.modules.get("transformers.modeling_utils")) is not None:
        _wrap_saving(module.PreTrainedModel, layer_class)


@functools.cache
def _wrap_saving(base: Any, layer_class: type) -> None:
    save_plain = base.save_pretrained

    @functools.wraps(save_plain)
    def save_either(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapter = getattr(model, "_hf_peft_config_loaded", False)
        is_packed = not saves_only_adapter and any(isinstance(layer, layer_class) for layer in model.modules())
        return (save_pretrained if is_packed else save_plain)(model, *args, **kwargs)

    base.save_pretrained = save_either
