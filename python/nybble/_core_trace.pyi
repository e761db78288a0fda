from collections.abc import Sequence
from typing import Any

def define_function(
    key: str, name: str, arity: int, value: str, gradient: str, cost: int, debug: bool, lineinfo: bool, /
) -> None: ...
def evaluate_function(
    key: str, inputs: Sequence[Any], quantized: int, dtype: str | None, scheme: Any = None, seed: Any = None
) -> Any: ...
