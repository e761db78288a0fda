from nybble.errors import NybbleError


class CollectiveError(NybbleError, RuntimeError):
    """A rank has ended, is stuck or has made another call. The message names the operation and that rank."""
