# Stubs, on their way into _core.pyi.
from typing import Any

def rope(
    x: Any, angles: Any, positions: Any, sequence_first: bool, interleaved: bool, backward: bool, out: Any
) -> Any: ...
