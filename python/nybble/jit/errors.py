from nybble.errors import ArgumentError


class CompileError(ArgumentError):
    """A compiler or linker has refused the code. The message holds its log, with the lines at fault."""
