"""The recipes, with Transformer Engine's names and fields. Each is a row of the C++ table and the changes to it."""

from __future__ import annotations

import dataclasses
from typing import Any

from nybble._arguments import check_choice, check_integer, check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.recipe.base import Changes, Format, MMParams, QParams, Recipe

_FP8_FORMATS = (Format.E4M3, Format.HYBRID)
_SCOPES = {"none": (), "weights": ("weight",), "activations": ("input",), "all": ("input", "weight")}


def _float32_scales(recipe: Recipe, role: str, params: QParams) -> Changes:
    refuse_unless(type(recipe).__name__, "fp4_2d_quantization", params.fp4_2d_quantization, False)
    return {
        "format": recipe.element_format("fp8_format", role, _FP8_FORMATS),
        "rule": "pow2" if params.power_2_scale else "exact",
    }


def _block(length: int, square: bool) -> tuple[int, int]:
    return (length if square else 1, length)


@dataclasses.dataclass(eq=False)
class DelayedScaling(Recipe):
    """FP8 with one scale a tensor, from the amaxes of earlier steps. The first step casts unscaled.

    Attributes:
        margin: Headroom above the amax, in powers of two.
        amax_compute_algo: "max" of the history, or "most_recent".
        reduce_amax: Whether ranks of `torch.distributed` share their amaxes. All must then enter the context.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    scaling_factor_compute_algo: None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: None = None

    base = "fp8_delayed"

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        return _float32_scales(self, role, params)

    def settings(self) -> dict[str, Any]:
        refuse_unless("DelayedScaling", "scaling_factor_compute_algo", self.scaling_factor_compute_algo, None)
        refuse_unless("DelayedScaling", "backward_override", self.backward_override, None)
        check_type("amax_compute_algo", self.amax_compute_algo, str)
        check_integer("amax_history_len", self.amax_history_len)
        check_integer("margin", self.margin)
        delayed = (self.amax_history_len, self.amax_compute_algo, self.margin)
        return {**super().settings(), "delayed": delayed, "reduce_amax": bool(self.reduce_amax)}


@dataclasses.dataclass(eq=False)
class Float8CurrentScaling(Recipe):
    """FP8 with one scale a tensor, from its own amax. The default recipe."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    base = "fp8"

    def default_params(self, role: str) -> QParams:
        return QParams(power_2_scale=self.use_power_2_scales)

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        return _float32_scales(self, role, params)


@dataclasses.dataclass(eq=False)
class Float8RowScaling(Recipe):
    """FP8 with a power-of-two scale for each line that a product sums along: torchao's row-wise recipe."""

    use_power_2_scales: bool = True
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    base = "fp8_row"

    def default_params(self, role: str) -> QParams:
        return QParams(power_2_scale=self.use_power_2_scales)

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        return _float32_scales(self, role, params)


@dataclasses.dataclass(eq=False)
class Float8BlockScaling(Recipe):
    """DeepSeek-V3's FP8: a scale for each 1x128 run (a `*_dim` of 1) or 128x128 tile (2)."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    base = "fp8_block"

    def default_params(self, role: str) -> QParams:
        return QParams(power_2_scale=not self.use_f32_scales)

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        field = {"input": "x", "weight": "w", "gradient": "grad"}[role] + "_block_scaling_dim"
        dimensions = getattr(self, field)
        check_choice(field, dimensions, (1, 2))
        return {**_float32_scales(self, role, params), "block": _block(128, dimensions == 2)}

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.x_block_scaling_dim + self.w_block_scaling_dim + self.grad_block_scaling_dim > 4:
            raise ArgumentError("Float8BlockScaling: at most one of the three block_scaling_dim fields may be 2")
        return settings


@dataclasses.dataclass(eq=False)
class MXFP8BlockScaling(Recipe):
    """FP8 with a power-of-two scale for each run of 32.

    Attributes:
        margin: Unused, as in Transformer Engine.
        enable_2d_quantization: Gives the weight 32x32 tiles.
    """

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    base = "mxfp8"

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        square = params.fp4_2d_quantization or (role == "weight" and self.enable_2d_quantization)
        return {"format": self.element_format("fp8_format", role, _FP8_FORMATS), "block": _block(32, square)}


@dataclasses.dataclass(eq=False)
class MXFP4BlockScaling(Recipe):
    """FP4 with a power-of-two scale for each run of 32. The fastest recipe on a CPU.

    Attributes:
        scale_rule: "up", "floor" or "even".
    """

    scale_rule: str = "up"
    fp4_format: Format = Format.E2M1
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    base = "mxfp4"

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        check_type("scale_rule", self.scale_rule, str)
        return {
            "format": self.element_format("fp4_format", role, (Format.E2M1,)),
            "rule": self.scale_rule,
            "block": _block(32, params.fp4_2d_quantization),
        }


@dataclasses.dataclass(eq=False)
class NVFP4BlockScaling(Recipe):
    """FP4 with an E4M3 scale for each run of 16, under one float32 scale a tensor.

    The weight has 16x16 tiles, gradients round stochastically, and both operands of the weight gradient go through
    the random Hadamard transform.

    Attributes:
        row_scaled_activation: Gives the input one float32 scale a row.
        nvfp4_4over6: Which of "none", "weights", "activations" or "all" choose between two scales for each block.
            A copy that has the Hadamard transform does not.
        nvfp4_4over6_e4m3_use_256: Which of those keep their scales to 256 instead of 448.
        nvfp4_4over6_err_mode: The error that chooses: "MAE" or "MSE".
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    base = "nvfp4"

    def default_params(self, role: str) -> QParams:
        return QParams(
            random_hadamard_transform=role != "weight" and not self.disable_rht,
            stochastic_rounding=role == "gradient" and not self.disable_stochastic_rounding,
            fp4_2d_quantization=role == "weight" and not self.disable_2d_quantization,
        )

    def scheme_changes(self, role: str, params: QParams) -> Changes:
        refuse_unless("NVFP4BlockScaling", "power_2_scale", params.power_2_scale, False)
        return {
            "format": self.element_format("fp4_format", role, (Format.E2M1,)),
            "scale_format": self.element_format("fp8_format", role, (Format.E4M3,)),
            "block": _block(16, params.fp4_2d_quantization),
            "global_scope": "row" if role == "input" and self.row_scaled_activation else "tensor",
        }

    def changes(self, role: str, params: QParams) -> tuple[Changes, Changes]:
        rowwise, columnwise = super().changes(role, params)
        check_choice("nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE", "mae", "mse"))
        use_256 = role in self._roles("nvfp4_4over6_e4m3_use_256")
        if role not in self._roles("nvfp4_4over6"):
            return rowwise, columnwise
        choice = {"four_over_six": self.nvfp4_4over6_err_mode, "scale_max": 0 if use_256 else 448}
        return {**rowwise, **choice}, columnwise if columnwise["hadamard"] else {**columnwise, **choice}

    def _roles(self, field: str) -> tuple[str, ...]:
        scope = getattr(self, field)
        check_choice(field, scope, tuple(_SCOPES))
        return _SCOPES[scope]


class CustomRecipe(Recipe):
    """Refused: it is built on Transformer Engine's quantizer classes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ArgumentError("CustomRecipe is not supported: assign QParams to a built-in recipe instead")


RECIPES: dict[str, type[Recipe]] = {
    kind.base: kind
    for kind in (
        DelayedScaling,
        Float8CurrentScaling,
        Float8RowScaling,
        Float8BlockScaling,
        MXFP8BlockScaling,
        MXFP4BlockScaling,
        NVFP4BlockScaling,
    )
}
"""Every recipe by its short name, which C++ and the command line use too."""


def checked_recipe(recipe: Recipe | None) -> Recipe:
    """An argument called `recipe`, where None is the default one."""
    if recipe is None:
        return Float8CurrentScaling()
    if isinstance(recipe, Recipe):
        return recipe
    meant = RECIPES.get(recipe.lower()) if isinstance(recipe, str) else recipe
    example = meant if isinstance(meant, type) and issubclass(meant, Recipe) else Float8CurrentScaling
    raise ArgumentTypeError(
        f"recipe is a {type(recipe).__name__}, expected a Recipe such as nybble.recipe.{example.__name__}()"
    )
