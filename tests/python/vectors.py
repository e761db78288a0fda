"""Reads the reference vectors. See ../vectors/README.md."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open


class Case:
    def __init__(self, name, metadata, tensors):
        prefix = name + "."
        self.keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._results = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        self._input = tensors.get(self.keys.get("input"))
        self.format = self.format_of("format")

    @property
    def results(self):
        return {name: tensor.to(torch.get_default_device()) for name, tensor in self._results.items()}

    @property
    def input(self):
        return self._input.to(torch.get_default_device())

    def format_of(self, key):
        return "e4m3" if self.keys.get(key) == "e4m3fn" else self.keys.get(key)


def cases(*patterns, where=lambda case: True):
    found = []
    for path in sorted(path for pattern in patterns for path in (Path(__file__).parents[1] / "vectors").glob(pattern)):
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        named = ((name, Case(name, metadata, tensors)) for name in metadata["cases"].split(","))
        found += [pytest.param(case, id=f"{path.stem}-{name}") for name, case in named if where(case)]
    assert found
    return pytest.mark.parametrize("case", found)
