"""What nybble raises. Each message names the argument, what came and what was expected."""


class NybbleError(Exception):
    """The base of the errors below."""


class ArgumentError(NybbleError, ValueError):
    """An argument has a value, a name or a device that the call does not take."""


class ShapeError(ArgumentError):
    """A tensor has the wrong shape."""


class CheckpointError(ArgumentError):
    """A checkpoint is damaged, incomplete or needs what nybble lacks. The message names the tensor or file."""


class DeviceError(NybbleError, RuntimeError):
    """A GPU, its driver or one of its libraries is missing or has failed."""


class ArgumentTypeError(NybbleError, TypeError):
    """An argument, or a tensor's elements, have the wrong type."""
