"""Turns a layer into a subclass of its own class, so that peft and transformers still know it."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils import parametrize


class Mixin(nn.Module):
    """Goes ahead of a layer's own class. The classes that result have no importable name, so pickling remakes them."""

    class_prefix: ClassVar[str]
    original_class: type[nn.Module]
    mixin: type[Mixin]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_mixed, (self.original_class, self.mixin), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _mixed_class(original: type, mixin: Any) -> Any:
    fields = {"original_class": original, "mixin": mixin, "__module__": mixin.__module__}
    return type(mixin.class_prefix + original.__name__, (mixin, original), fields)


def _new_mixed(original: type, mixin: type) -> Any:
    return object.__new__(_mixed_class(original, mixin))


def mix_in(layer: nn.Module, mixin: type) -> None:
    """Changes the layer's class in place. This replaces any mixin that it has."""
    kind: type = type(layer)
    if parametrize.is_parametrized(layer):  # its class must stay outermost, to be removed again
        layer.__class__ = type(kind.__name__, (_mixed_class(kind.__bases__[0], mixin),), dict(vars(kind)))
    else:
        layer.__class__ = _mixed_class(layer.original_class if isinstance(layer, Mixin) else kind, mixin)
