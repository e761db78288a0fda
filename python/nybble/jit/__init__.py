"""Your own code, compiled at run time against nybble's formats."""

from nybble.jit import tracing
from nybble.jit.errors import CompileError
from nybble.jit.kernels import Kernel, Module, compile, include_dir
from nybble.jit.tracing import *  # noqa: F403

__all__ = ["CompileError", "Kernel", "Module", "compile", "include_dir"]
__all__ += tracing.__all__
