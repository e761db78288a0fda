"""Lets frameworks that import `transformer_engine` themselves find nybble under that name."""

from __future__ import annotations

import copyreg
import importlib.abc
import importlib.metadata
import os
import pathlib
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nybble import recipe
from nybble.errors import NybbleError
from nybble.pytorch._paths import PACKAGE, add_module

NAME = "transformer_engine"
VERSION = "2.20.0"
"""The release of Transformer Engine whose interface nybble has. Frameworks choose their arguments by it."""


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\nSummary: nybble, under this name\n"
        return {"METADATA": metadata, "top_level.txt": NAME}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> pathlib.Path:
        return pathlib.Path(__file__).parents[2] / path


class _Finder(importlib.abc.MetaPathFinder):
    """Gives the installed metadata. Every module that exists is already in `sys.modules`, so it refuses the others."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> None:
        if fullname.startswith(NAME + "."):  # else Python would load one of nybble's files a second time
            raise ModuleNotFoundError(f"No module named {fullname!r}: {NAME} is nybble, which lacks it", name=fullname)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == NAME:
            yield _Distribution()


def _blank_layer(path: str) -> Any:
    return object.__new__(pkgutil.resolve_name(path))


def _reduce_layer(layer: Any) -> tuple[Any, ...]:
    """Names the class as nybble does, so that the pickle loads in a process that has installed nothing."""
    kind = type(layer)
    module = kind.__module__.replace(f"{NAME}.pytorch", PACKAGE, 1)
    return _blank_layer, (f"{module}:{kind.__qualname__}",), layer.__getstate__()


def _rename_layers() -> None:
    """Lightning, for one, recognises Transformer Engine's layers by their `__module__`."""
    public = [*vars(sys.modules[PACKAGE]).values(), *vars(sys.modules[f"{PACKAGE}.ops"]).values()]
    for kind in public:
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module) and kind.__module__.startswith(PACKAGE):
            kind.__module__ = kind.__module__.replace(PACKAGE, f"{NAME}.pytorch", 1)
            copyreg.pickle(kind, _reduce_layer)


def install_as_transformer_engine() -> None:
    """From now on in this process, `import transformer_engine` gives nybble. Call it before importing a framework.

    `transformer_engine.pytorch` is then `nybble.pytorch`, and `transformer_engine.common.recipe` is `nybble.recipe`.
    `__version__` and `importlib.metadata` say 2.20.0, and the layers' `__module__` has the new name. Nothing is written
    to disk, so a process that is spawned must call it too. A second call does nothing.

    Raises:
        NybbleError: If another `transformer_engine` has been imported already.
    """
    imported = sys.modules.get(NAME)
    if imported is not None:
        if getattr(imported, "pytorch", None) is sys.modules[PACKAGE]:
            return
        raise NybbleError(
            f"{NAME} is already imported from {getattr(imported, '__file__', 'elsewhere')}: call "
            "install_as_transformer_engine() before anything imports it"
        )
    vars(add_module(NAME)).update(__version__=VERSION)
    add_module(f"{NAME}.common")
    add_module(f"{NAME}.common.recipe", recipe)
    add_module(f"{NAME}.pytorch", sys.modules[PACKAGE])
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGE + "."):
            sys.modules[name.replace(PACKAGE, f"{NAME}.pytorch", 1)] = module
    sys.meta_path.insert(0, _Finder())
    _rename_layers()
