"""A part uses only those below it, as in docs/architecture.md. Parts of one row do not use each other."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "nybble"

CPP_ROWS = [
    "python/bindings",
    "src/layers src/comm src/tuning",
    "src/ops",
    "src/user_kernels",
    "src/cpu src/cuda",
    "src/jit",
    "src/core",
    "include/nybble",
    "include/nybble/kernel",
    "include/nybble/numerics",
]
PYTHON_ROWS = [
    "__main__",
    "cli",
    "checkpoint",
    "pytorch distributed",
    "__init__",
    "cpu cuda fitting fused tuning",
    "_matmul ops recipe",
    "_plan jit",
    "tensor",
    "schemes",
    "_arguments",
    "_core errors",
]
LAZY_ENTRIES = {"pytorch/models/pretrained.py", "pytorch/models/packed_saving.py"}
"""These offer checkpoints under `te.`, and import them only when they are called."""


def depths(rows):
    return {part: depth for depth, row in enumerate(rows) for part in row.split()}


def upward(uses, rows):
    depth = depths(rows)
    return [f"{file} uses {used}" for file, user, used in uses if user != used and depth[used] <= depth[user]]


def cpp_part(path):
    return max((part for part in depths(CPP_ROWS) if path.is_relative_to(ROOT / part)), key=len)


def includes():
    """Each file, its part, and the part of a header of nybble's that it includes."""
    for folder in ("include", "src", "python/bindings"):
        for path in (path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp")):
            for name in re.findall(r'^#\s*include ["<](.+)[">]', path.read_text(encoding="utf-8"), re.MULTILINE):
                for header in (base / name for base in (path.parent, ROOT / "src", ROOT / "include")):
                    if header.is_file():
                        yield path.relative_to(ROOT), cpp_part(path), cpp_part(header.resolve())
                        break


def imports():
    """Each file, its part, and the part of a module of nybble's that it imports."""
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not (str(file) in LAZY_ENTRIES and node.col_offset):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, part, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    if package == "nybble":
                        is_module = part and any(PACKAGE.glob(f"{part}*"))
                        yield file, file.parts[0].removesuffix(".py"), part if is_module else "__init__"


def test_cpp_includes_only_what_is_below():
    uses = list(includes())

    assert {user for _, user, _ in uses} == set(depths(CPP_ROWS))
    assert upward(uses, CPP_ROWS) == []


def test_python_imports_only_what_is_below():
    uses = list(imports())

    assert {"pytorch", "cli", "tensor"} <= {user for _, user, _ in uses}
    assert upward(uses, PYTHON_ROWS) == []


def test_numerics_needs_no_standard_header():
    for path in (ROOT / "include" / "nybble" / "numerics").iterdir():
        assert not re.findall(r"#\s*include <(?!nybble/).+>", path.read_text(encoding="utf-8")), path.name
