"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.parallel.checkpoints import as_dtensors
from nybble.pytorch.parallel.experts import ExpertExchange
from nybble.pytorch.parallel.fsdp import gather_weights_quantized

__all__ = ["ExpertExchange", "as_dtensors", "gather_weights_quantized"]
