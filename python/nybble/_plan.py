"""From a recipe's settings to the C++ table that layers run on."""

from __future__ import annotations

import ast
import dataclasses
import functools
from typing import Any

from nybble import _core, schemes
from nybble.errors import ArgumentError
from nybble.schemes import Scheme

ROLES = ("input", "weight", "gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A validated recipe. `key` is a Python literal that rebuilds it, so that a compiled graph can name it."""

    key: str
    native: _core.Recipe
    schemes: dict[str, tuple[Scheme, Scheme]]
    history_length: int  # 0 without delayed scaling
    reduce_amax: bool
    stochastic_forward: bool
    stochastic_backward: bool
    calibrating: bool  # records amaxes without gradients too
    quantizes: bool  # False if it only calibrates
    backward_override: str | None
    quantizes_backward: bool

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return plan_for, (self.key,)


@functools.lru_cache(maxsize=1024)
def plan_for(key: str) -> Plan:
    """`key` spells a dict: the C++ recipe to start from, changes to the two schemes of each role, and the rest."""
    settings = ast.literal_eval(key)
    base = iter(_core.recipe_schemes(settings["base"]))
    table = {}
    for role in ROLES:
        pair = [schemes.from_native(next(base)).replace(**changes) for changes in settings[role]]
        rowwise, columnwise = pair if settings["chip"] is None else (scheme.on(settings["chip"]) for scheme in pair)
        table[role] = rowwise, columnwise
    delayed = settings.get("delayed")
    stochastic = {role for role, pair in table.items() if any(scheme.rounding == "stochastic" for scheme in pair)}
    quantizes, backward_override = settings.get("quantizes", True), settings.get("backward_override")
    if backward_override == "dequantized" and stochastic - {"gradient"}:
        raise ArgumentError("backward_override is 'dequantized', which needs inputs and weights rounded to nearest")
    return Plan(
        key=key,
        native=_core.Recipe(
            [scheme.native for pair in table.values() for scheme in pair], delayed, settings["narrow_cores"]
        ),
        schemes=table,
        history_length=delayed[0] if delayed else 0,
        reduce_amax=settings.get("reduce_amax", False),
        stochastic_forward=bool(stochastic - {"gradient"}),
        stochastic_backward="gradient" in stochastic,
        calibrating=settings.get("calibrating", False),
        quantizes=quantizes,
        backward_override=backward_override,
        quantizes_backward=quantizes and backward_override is None,
    )
