# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

from nybble._core import Scheme, _Parts

def fit(x: Any, scheme: Scheme, search: bool, importance: Any, shared_amax: float, scale_dtype: str) -> _Parts: ...
def recode(x: Any, like: Any, factors: Any, order: Sequence[int]) -> _Parts: ...
