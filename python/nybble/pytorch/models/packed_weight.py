"""A frozen weight as codes and scales, with the rule for its input."""

from __future__ import annotations

import dataclasses

import torch

from nybble import schemes
from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor

PARTS = ("codes", "scales", "global_scale", "input_scale")
_CALIBRATED = (("tensor", "exact", "none"), ((1, 16), "nvfp4", "tensor"))


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight:
    """What `te.pack` puts in the place of a parameter.

    Attributes:
        values: [outputs, inputs] or [experts, outputs, inputs], quantized by rows, whichever way the layer kept it.
        activations: The scheme that rounds the layer's input. None leaves the input as it is.
        input_scale: A calibrated float32 scale, of shape [] or [experts], for "fp8" `activations`, or as the global
            scale of "nvfp4". Larger inputs saturate. None takes that scale from each input.
        input_form: Whether `input_scale` is a "multiplier" of the codes or, as a global scale can be, a "divisor".
    """

    values: QuantizedTensor
    activations: Scheme | None = None
    input_scale: Tensor | None = None
    input_form: str = "multiplier"

    def __post_init__(self) -> None:
        check_type("values", self.values, QuantizedTensor)
        check_type("values.data", self.values.data, Tensor)
        if len(self.values.shape) not in (2, 3) or self.values.axis != "row":
            raise ShapeError(f"values is {self.values}, expected a matrix or a stack of them, quantized by rows")
        if self.activations is not None:
            vars(self)["activations"] = schemes.scheme(self.activations)
        if self.input_scale is not None:
            self._check_input_scale(self.input_scale)

    def _check_input_scale(self, scale: Tensor) -> None:
        check_type("input_scale", scale, Tensor)
        inputs = self.activations
        if inputs is None or (inputs.block, inputs.rule, inputs.global_scope) not in _CALIBRATED:
            raise ArgumentError(f"input_scale needs activations like 'fp8' or 'nvfp4', not {inputs}")
        forms = ("multiplier",) if inputs.global_scope == "none" else ("multiplier", "divisor")
        if self.input_form not in forms:
            raise ArgumentError(f"input_form is {self.input_form!r}, expected {' or '.join(map(repr, forms))}")
        if scale.dtype != torch.float32:
            raise ArgumentTypeError(f"input_scale is {scale.dtype}, expected float32")
        if scale.shape != self.values.shape[:-2]:
            raise ShapeError(f"input_scale has shape {list(scale.shape)}, expected {list(self.values.shape[:-2])}")
        if not scale.is_meta and not bool((scale.isfinite() & (scale > 0)).all()):
            raise ArgumentError(f"input_scale is {scale.tolist()}, expected finite and positive")

    def parts(self) -> dict[str, Tensor | None]:
        """Its tensors, by the names in `PARTS`."""
        q = self.values
        return dict(zip(PARTS, (q.data, q.scales, q.stored_global, self.input_scale), strict=True))
