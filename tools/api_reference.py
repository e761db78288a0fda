"""Writes docs/api.md from the docstrings: `python tools/api_reference.py`."""

import ast
import enum
import functools
import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import nybble

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 116
MODULES = [
    "nybble",
    "nybble.cpu",
    "nybble.cuda",
    "nybble.distributed",
    "nybble.fitting",
    "nybble.fused",
    "nybble.jit",
    "nybble.recipe",
    "nybble.tuning",
    "nybble.pytorch",
    "nybble.pytorch.attention",
    "nybble.pytorch.distributed",
    "nybble.pytorch.ops",
    "nybble.pytorch.optimizers",
    "nybble.pytorch.quantization",
    "nybble.pytorch.router",
    "nybble.pytorch.utils",
]
HEADER = """# API reference

`python tools/api_reference.py` writes this page from the docstrings. A name is listed under the first module that has
it, and a method under the class that defines it.
"""


def public_names(module: ModuleType) -> list[str]:
    """What a package's `__init__.py` gathers, or what a module lists in `__all__` or else defines."""
    names = [name for name, value in vars(module).items() if not name.startswith("_") and not inspect.ismodule(value)]
    if not hasattr(module, "__path__"):
        defined = [name for name in names if getattr(getattr(module, name), "__module__", None) == module.__name__]
        names = getattr(module, "__all__", defined)
    return sorted(names, key=str.lower)


@functools.cache
def constant_docstrings() -> dict[str, str]:
    """The strings that follow assignments, which Python does not keep."""
    found = {}
    for path in sorted(Path(inspect.getfile(nybble)).parent.rglob("*.py")):
        for first, second in itertools.pairwise(ast.parse(path.read_text(encoding="utf-8")).body):
            if isinstance(first, ast.Assign | ast.AnnAssign) and isinstance(second, ast.Expr):
                target = first.targets[0] if isinstance(first, ast.Assign) else first.target
                if isinstance(second.value, ast.Constant):
                    found.setdefault(ast.unparse(target), second.value.value)
    return found


def docstring(name: str, value: Any) -> str:
    """Its own: neither inherited, nor made up by `dataclass`, `NamedTuple` or `Enum`."""
    if inspect.isclass(value):
        text = vars(value).get("__doc__") or ""
        return "" if text.startswith((value.__name__ + "(", "An enumeration")) else inspect.cleandoc(text)
    is_documented = callable(value) or isinstance(value, property)
    return inspect.cleandoc((value.__doc__ if is_documented else constant_docstrings().get(name)) or "")


def as_markdown(text: str) -> str:
    """Sections such as `Args:` become lists."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"\n {8,}", " ", section[2])
        title = "" if section[1] == "Args" else f"{section[1]}:\n\n"
        return title + re.sub(
            r"^ {4}([^:\n]+):", lambda item: f"- `{item[1].replace(', ', '`, `')}`:", items, flags=re.M
        )

    return re.sub(r"^(Args|Attributes|Raises):\n((?: {4}.*\n?)+)", as_list, text, flags=re.M)


class _Shown(str):
    __repr__ = str.__str__


def signature(name: str, function: Any) -> str:
    """Without annotations or `self`, wrapped between arguments."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if inspect.isfunction(default) or isinstance(default, enum.Enum):
            default = _Shown(getattr(default, "__name__", default))
        if parameter.name not in ("self", "cls"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    lines = [""]
    for part in re.split(r"(?<=, )", f"{name}{inspect.Signature(parameters)}"):
        if len(lines[-1] + part) > WIDTH:
            lines.append("    ")
        lines[-1] += part
    return "```text\n" + "\n".join(line.rstrip() for line in lines) + "\n```"


def members(kind: type, public: set[int]) -> dict[str, Any]:
    """Those of the class and of its bases in nybble that have no entry of their own."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if base is kind or (base.__module__.startswith("nybble") and id(base) not in public):
            for name, member in vars(base).items():
                member = getattr(member, "__func__", member)
                if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    found.setdefault(name, member)
    return {name: member for name, member in found.items() if name != "set_extra_state"}  # PyTorch calls it


def describe(name: str, value: Any, public: set[int]) -> Iterator[str]:
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield ", ".join(f"`{name}.{member}`" for member in value.__members__)
    elif inspect.isclass(value):
        constructor = value.__new__ if issubclass(value, tuple) else value.__init__
        if issubclass(value, tuple) or getattr(constructor, "__module__", "").startswith("nybble"):
            yield signature(name, constructor)
    elif callable(value):
        yield signature(name, value)
    yield as_markdown(docstring(name, value))
    for member_name, member in (members(value, public) if inspect.isclass(value) else {}).items():
        text, is_property = docstring(member_name, member), isinstance(member, property)
        if is_property and text:
            yield f"`{name}.{member_name}`: {text}"
        elif text or (member_name == "forward" and member.__code__.co_argcount > 2):
            yield from (signature(f"{name}.{member_name}", member), as_markdown(text))


def entries() -> dict[str, dict[str, Any]]:
    """Each module's public names that no earlier module has."""
    seen: set[tuple[str, int]] = set()
    found: dict[str, dict[str, Any]] = {}
    for path in MODULES:
        module = importlib.import_module(path)
        values = {name: getattr(module, name) for name in public_names(module)}
        found[path] = {name: value for name, value in values.items() if (name, id(value)) not in seen}
        seen |= {(name, id(value)) for name, value in values.items()}
    return found


def page() -> str:
    modules = entries()
    public = {id(value) for values in modules.values() for value in values.values()}
    summaries = {path: inspect.getdoc(importlib.import_module(path)).split("\n")[0] for path in modules}
    rows = [f"| [`{path}`](#{path.replace('.', '')}) | {summary} |" for path, summary in summaries.items()]
    parts = [HEADER.strip(), "\n".join(["| Module | Holds |", "|---|---|", *rows])]
    for path, values in modules.items():
        parts.append(f"## {path}")
        for name, value in values.items():
            parts += [f"### {path}.{name}", *describe(name, value, public)]
    return "\n\n".join(part for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
