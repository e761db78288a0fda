"""What all recipes share."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
from typing import Any, ClassVar, NamedTuple, TypeVar

from nybble._arguments import check_choice, check_type, refuse_unless
from nybble._plan import Plan, plan_for
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.schemes import Scheme

RecipeT = TypeVar("RecipeT", bound="Recipe")
Changes = dict[str, Any]

_MEANINGLESS = ("params_dtype", "device")
_BACKWARD_OVERRIDES = (None, "high_precision", "dequantized")


class FormatLimits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """Element formats. HYBRID is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = FormatLimits(6, 6)
    E4M3 = FormatLimits(448, 448)
    E5M2 = FormatLimits(57344, 57344)
    HYBRID = FormatLimits(448, 57344)


class MMParams(NamedTuple):
    """A speed hint. Sums are never less precise than a split accumulator makes them, which satisfies either value."""

    use_split_accumulator: bool = True


@dataclasses.dataclass(frozen=True)
class QParams:
    """How one operand is quantized. The Hadamard transform applies to its column-wise copy."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


def _check_flags(settings: Any) -> None:
    """The "false" of a configuration file would count as true."""
    for field in dataclasses.fields(settings):
        if isinstance(field.default, bool) and isinstance(value := getattr(settings, field.name), str):
            raise ArgumentTypeError(f"{type(settings).__name__}: {field.name} is the string {value!r}, expected bool")


class OperandParams:
    """An attribute that follows the recipe's keywords until a `QParams` is assigned to it."""

    def __init__(self, role: str) -> None:
        self.role = role

    def __get__(self, recipe: Recipe | None, owner: type) -> Any:
        return self if recipe is None else recipe.default_params(self.role)


class _PlanCache:
    """A recipe's last plan and the attributes that it was made from, kept out of `vars`."""

    __slots__ = ("_resolved",)
    _resolved: tuple[dict[str, Any], Plan]


@dataclasses.dataclass(eq=False, kw_only=True)
class Recipe(_PlanCache):
    """Says which scheme each operand of a linear layer's three products takes.

    Attributes:
        chip: Whose number formats to compute with. See `on`.
        narrow_cores: When a GPU may use its FP8 and FP4 tensor cores, as in `nybble.linear`.
        backward_override: Leaves the backward pass unquantized. Under "high_precision" it multiplies the original input
            and weight, and under "dequantized" the values that the forward pass multiplied. Delayed scaling refuses it.
        interval, override_linear_precision, params_dtype, device: Frameworks pass these. The first two must keep
            their defaults, and the others mean nothing to a recipe.
    """

    chip: str | None = None
    narrow_cores: str = "auto"
    interval: int = dataclasses.field(default=1, repr=False)
    override_linear_precision: tuple[bool, ...] = dataclasses.field(default=(False, False, False), repr=False)
    params_dtype: object = dataclasses.field(default=None, repr=False)
    device: object = dataclasses.field(default=None, repr=False)

    base: ClassVar[str]
    """The C++ recipe that this one changes."""

    def __post_init__(self) -> None:
        if not hasattr(self, "base"):
            raise ArgumentTypeError("Recipe is only a base class: use one of its subclasses")
        torch = sys.modules.get("torch")
        if torch is None or not torch.compiler.is_dynamo_compiling():  # the compiled graph validates it later
            self._checked_plan()

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and self._attributes() == other._attributes()

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _MEANINGLESS}

    def on(self: RecipeT, chip: str) -> RecipeT:
        """A copy that computes as `chip` does: "gfx942" has FNUZ formats, "gfx950" and "sm_80" on the OCP ones."""
        check_type("chip", chip, str)
        result = copy.copy(self)
        result.chip = chip
        result.plan()
        return result

    def schemes(self) -> dict[str, tuple[Scheme, Scheme]]:
        """The row-wise and column-wise schemes of the "input", the "weight" and the "gradient"."""
        return dict(self.plan().schemes)

    def plan(self) -> Plan:
        """The table for today's field values. It is rebuilt only after one has changed."""
        resolved = getattr(self, "_resolved", None)
        if resolved is None or resolved[0] != vars(self):
            resolved = self._resolved = dict(vars(self)), self._checked_plan()
        return resolved[1]

    def _checked_plan(self) -> Plan:
        kind = type(self)
        _check_flags(self)
        for name, value in vars(self).items():
            if isinstance(value, QParams):
                _check_flags(value)
            # Every field has its default on the class. A framework's subclass may keep attributes of its own.
            if not hasattr(kind, name) and kind.__module__.startswith(__package__):
                raise ArgumentTypeError(f"{kind.__name__}: {name} was assigned, but this recipe has no such field")
        return plan_for(self.key())

    def key(self, **extra: bool) -> str:
        """The argument of `plan_for`. `torch.compile` traces this, and so watches every field that it reads."""
        name = type(self).__name__
        refuse_unless(name, "interval", self.interval, 1)
        check_type("override_linear_precision", self.override_linear_precision or (), (tuple, list))
        refuse_unless(name, "override_linear_precision", any(self.override_linear_precision or ()), False)
        for field in ("fp8_dpa", "fp8_mha"):
            refuse_unless(name, field, getattr(self, field), False)
        override = getattr(self, "backward_override", None)
        check_choice("backward_override", override, _BACKWARD_OVERRIDES)
        check_type("narrow_cores", self.narrow_cores, str)
        shared = {
            "base": self.base,
            "chip": self.chip,
            "narrow_cores": self.narrow_cores,
            "backward_override": override,
        }
        return repr({**shared, **self.settings(), **extra})

    def settings(self) -> dict[str, Any]:
        """Literal values: the changes to the two schemes of each role, and any of delayed scaling."""
        return {
            "input": self.changes("input", self.params("input")),
            "weight": self.changes("weight", self.params("weight")),
            "gradient": self.changes("gradient", self.params("gradient")),
        }

    fp8_quant_fwd_inp = fp4_quant_fwd_inp = OperandParams("input")
    fp8_quant_fwd_weight = fp4_quant_fwd_weight = OperandParams("weight")
    fp8_quant_bwd_grad = fp4_quant_bwd_grad = OperandParams("gradient")

    def default_params(self, role: str) -> QParams:
        return QParams()

    def params(self, role: str) -> QParams:
        """Of the attribute with this recipe's width. The one with the other width must not have been assigned."""
        suffix = {"input": "quant_fwd_inp", "weight": "quant_fwd_weight", "gradient": "quant_bwd_grad"}[role]
        own, other = ("fp4", "fp8") if "fp4" in self.base else ("fp8", "fp4")
        refuse_unless(
            type(self).__name__, f"{other}_{suffix}", getattr(self, f"{other}_{suffix}"), self.default_params(role)
        )
        return getattr(self, f"{own}_{suffix}")  # type: ignore[no-any-return]

    def changes(self, role: str, params: QParams) -> tuple[Changes, Changes]:
        """What differs from `base`, in the row-wise and the column-wise scheme of `role`."""
        check_type(f"the QParams of the {role}", params, QParams)
        check_type("amax_epsilon", params.amax_epsilon, (float, int))
        if not 0 <= params.amax_epsilon < 3e38:
            raise ArgumentError(f"amax_epsilon is {params.amax_epsilon}, expected 0 or a positive float32")
        shared = {
            "amax_floor": float(params.amax_epsilon),
            "rounding": "stochastic" if params.stochastic_rounding else "nearest",
            **self.scheme_changes(role, params),
        }
        return shared, {**shared, "hadamard": bool(params.random_hadamard_transform)}

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        """The fields of a `Scheme` that differ from `base` in both copies of `role`. A subclass may change any."""
        raise NotImplementedError

    def element_format(self, field: str, role: str, allowed: tuple[Format, ...]) -> str:
        chosen = getattr(self, field)
        check_type(field, chosen, Format)
        if chosen not in allowed:
            expected = " or ".join([option.name for option in allowed])
            raise ArgumentError(f"{type(self).__name__}: {field} is {chosen.name}, expected {expected}")
        if chosen is Format.HYBRID:
            return "e5m2" if role == "gradient" else "e4m3"
        return str(chosen.name.lower())

    def delayed(self) -> bool:
        return self.base == "fp8_delayed"

    def float8_current_scaling(self) -> bool:
        return self.base == "fp8"

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_row_scaling(self) -> bool:
        return self.base == "fp8_row"

    def float8_block_scaling(self) -> bool:
        return self.base == "fp8_block"

    def mxfp8(self) -> bool:
        return self.base == "mxfp8"

    def mxfp4(self) -> bool:
        return self.base == "mxfp4"

    def nvfp4(self) -> bool:
        return self.base == "nvfp4"

    def custom(self) -> bool:
        return False
