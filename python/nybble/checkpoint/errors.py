from nybble.errors import ArgumentError


class CheckpointError(ArgumentError):
    """A checkpoint is damaged, incomplete or needs what nybble lacks. The message names the tensor or file."""
