"""Your own code, compiled at run time against nybble's formats."""

from nybble.jit.errors import CompileError

__all__ = ["CompileError"]
