"""Installs nybble as a user would, into a new environment outside the checkout, and runs the first examples there.

It starts with NumPy alone and a C++ project, and then adds PyTorch. The environment variable CXX picks the compiler.
"""

import argparse
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LARGEST_WHEEL = 15e6

TYPED_PROGRAM = """
import nybble._core
from typing_extensions import assert_type

assert_type(nybble.cpu.targets(), list[str])
assert_type(nybble._core.cpu_threads(), int)
"""
ONE_POOL = """
import pathlib, nybble, torch

mapped = {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}
runtimes = [path for path in mapped if pathlib.Path(path).name.startswith(("libgomp", "libomp", "libiomp"))]
torch.set_num_threads(3)
print("PyTorch", torch.__version__, "with", *runtimes)
assert len(runtimes) == 1 and nybble.cpu.threads() == 3
"""


class Environment:
    """A virtual environment that starts empty. Commands run in the folder around it."""

    def __init__(self, folder: Path, python: str, constraints: list[str]) -> None:
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.run(python, "-m", "venv", "--without-pip", "venv")
        (folder / "constraints.txt").write_text("\n".join(constraints))

    def run(self, *command: str | Path) -> None:
        subprocess.run(command, cwd=self.folder, check=True)

    def python(self, program: str) -> None:
        self.run(self.bin / "python", "-c", program)

    def install(self, *arguments: str) -> None:
        pip = [sys.executable, "-m", "pip", "--python", str(self.bin / "python")]
        self.run(
            *pip, "install", "-q", "--constraint=constraints.txt", "--build-constraint=constraints.txt", *arguments
        )


def oldest_versions() -> list[str]:
    """Each lower bound of pyproject.toml, as a pin."""
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return sorted({f"{name}=={version}" for name, version in bounds})


def first_example(page: str) -> str:
    return (ROOT / page).read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]


def install_nybble(environment: Environment, source: str, options: list[str]) -> None:
    if source.endswith(".whl") and (size := Path(source).stat().st_size) > LARGEST_WHEEL:
        sys.exit(f"{source} has {size} bytes, expected at most {LARGEST_WHEEL:.0f}")
    start = time.monotonic()
    environment.install(source, *options)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"Installed in {time.monotonic() - start:.0f} s and {used.ru_utime + used.ru_stime:.0f} s of CPU time; "
        f"the largest process took {used.ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )


def check_without_pytorch(environment: Environment) -> None:
    environment.python(first_example("docs/installing.md"))
    environment.run(environment.bin / "nybble", "--help")
    environment.run(environment.bin / "nybble", "info")
    environment.run(
        sys.executable, "-m", "mypy", "--python-executable", environment.bin / "python", "-c", TYPED_PROGRAM
    )


def check_cmake_project(environment: Environment) -> None:
    (package,) = environment.folder.glob("venv/lib/python*/site-packages/nybble")
    environment.run("cmake", "-S", ROOT / "examples" / "cpp", "-B", "project", f"-DCMAKE_PREFIX_PATH={package}")
    environment.run("cmake", "--build", "project")
    environment.run("project/train_mlp", "nvfp4")


def check_with_pytorch(environment: Environment) -> None:
    environment.install("--no-compile", "nybble[torch]")
    environment.python(first_example("README.md"))
    environment.python(ONE_POOL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a wheel, an sdist, or an address such as git+file:///path")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--oldest", action="store_true", help="take the oldest version allowed of every dependency")
    parser.add_argument("--pip", default="", metavar="OPTIONS", help="more options for installing nybble")
    parser.add_argument("--pytest", metavar="OPTIONS", help="finally run the Python tests there, with these options")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and leave it")
    arguments = parser.parse_args()
    source = arguments.source if "://" in arguments.source else str(Path(arguments.source).resolve())

    with tempfile.TemporaryDirectory() as temporary:
        if arguments.keep:
            arguments.keep.mkdir(parents=True)
        folder = Path(arguments.keep or temporary).resolve()
        environment = Environment(folder, arguments.python, oldest_versions() if arguments.oldest else [])
        install_nybble(environment, source, shlex.split(arguments.pip))
        check_without_pytorch(environment)
        check_cmake_project(environment)
        check_with_pytorch(environment)
        if arguments.pytest is not None:
            environment.install("--no-compile", "--group", f"{ROOT / 'pyproject.toml'}:test")
            environment.run(environment.bin / "pytest", ROOT / "tests" / "python", *shlex.split(arguments.pytest))
    print(f"{source} works")


if __name__ == "__main__":
    main()
