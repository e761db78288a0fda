"""The tables of whole programs: imports, the command line, C++ and collectives."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import convert
import torch
from layers import step
from timing import in_new_process, race

from surveyed.feature import Program
from surveyed.inputs import inputs

BENCHMARKS = Path(__file__).parents[1]
BUILT = BENCHMARKS.parent / "build" / "make" / "benchmarks" / "cpp"
Figures = Iterator[tuple[str, float, float]]


def table_of(*command: object) -> list[list[str]]:
    """The body of the Markdown table that a program prints."""
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    return [line.strip("| ").split("|") for line in lines if line.lstrip().startswith("|")][2:]


def command_line(*arguments: object) -> str:
    return f"from nybble.cli import app; app({list(map(str, arguments))}, standalone_mode=False)"


def start_up(ours: str, theirs: str) -> Figures:
    yield "start", in_new_process(ours)[0], in_new_process(theirs)[0]


def conversion() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in"), Path(folder, "out")
        convert.write_model(source, layers=2)
        for name, options in {"fp8_row": (), "nvfp4": ("--no-search",)}.items():
            ours = convert.ours(source, out, "-s", name, *options)[1]
            yield f"{name}, after imports", ours, convert.copy_as_many_bytes(source, out)[1]


def loading() -> Figures:
    imports = "import transformers, nybble.pytorch as te, nybble.checkpoint.loading; transformers.LlamaForCausalLM"
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in"), Path(folder, "out")
        convert.write_model(source, layers=2)
        convert.ours(source, out, "-s", "nvfp4", "--no-search")
        generate = ".generate(torch.ones(1, 8, dtype=torch.long), max_new_tokens=8, min_new_tokens=8)"
        ours = in_new_process(f"import torch; {imports}", f"te.from_pretrained({str(out)!r}){generate}")
        plain = f"transformers.AutoModelForCausalLM.from_pretrained({str(source)!r}){generate}"
        theirs = in_new_process("import torch, transformers; transformers.LlamaForCausalLM", plain)
        yield "with imports", ours[0], theirs[0]
        yield "after imports", ours[1], theirs[1]


def inspection() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in")
        convert.write_model(source, layers=2)
        yield from start_up(command_line("inspect", source), "import torch")


BENCH = command_line("bench", "-m", 61, "-n", 131, "-k", 127, "--seconds", 0.01)
PROGRAMS = [
    Program("import nybble", "import ml_dtypes", partial(start_up, "import nybble", "import ml_dtypes")),
    Program("import nybble.pytorch", "import torch", partial(start_up, "import nybble.pytorch", "import torch")),
    *(
        Program(f"nybble {name}", "importing NumPy and typer", partial(start_up, code, "import numpy, typer"), True)
        for name, code in {"--help": command_line("--help"), "info": command_line("info"), "bench": BENCH}.items()
    ),
    Program("nybble inspect", "importing PyTorch", inspection, is_limit=True),
    Program("nybble quantize", "moving the bytes", conversion, is_limit=True),
]
CHECKPOINTS = [Program("from_pretrained nvfp4, 8 tokens", "transformers in bfloat16", loading)]


def cpp_linear(recipe: str) -> Figures:
    for name, case in inputs(512, 10_000, without=("transposed", "strided", "float32", "float16")).items():
        ours = float(table_of(BUILT / "nybble_benchmark", recipe, case.rows, case.cols, case.outs)[0][5]) / 1e6
        plain = torch.nn.Linear(case.cols, case.outs, bias=True, dtype=case.fastest_dtype)
        yield name, ours, race({name: step(plain, case.tensor().to(case.fastest_dtype), None)}, 0.02, 3)[name]


def launched(*command: object) -> Figures:
    """Nothing, without the launcher or the program."""
    if shutil.which(str(command[0])) and Path(str(command[-1])).exists():
        for name, ours, theirs, *_ in table_of(*command):
            yield name.strip(), float(ours) / 1e6, float(theirs) / 1e6


TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
CPP = [Program(f"Linear {recipe}", "PyTorch", partial(cpp_linear, recipe)) for recipe in ("fp8", "mxfp4")]
COLLECTIVES = [
    Program("all_reduce from C++", "Open MPI", partial(launched, "mpirun", "-n", 2, BUILT / "nybble_collectives")),
    Program("torch.distributed", "Gloo", partial(launched, *TORCHRUN, BENCHMARKS / "collectives.py")),
]
