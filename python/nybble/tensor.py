"""The one quantized tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nybble import _core, schemes
from nybble._arguments import Array, check_type, dtype_name, integers_of, like_array
from nybble.errors import ArgumentTypeError
from nybble.schemes import Scheme


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class QuantizedTensor:
    """Codes and scales that stand for a tensor. Get one from `nybble.quantize` or `from_parts`.

    Attributes:
        data: uint8 codes, row-major. FP4 has two a byte, the even column low, and each row starts a new byte.
        scales: [leading dimensions..., row blocks, column blocks], unpadded: uint8 codes, or float32.
        dtype: The name of the source's element type.
        axis: "row" if blocks run along the last dimension, "column" if along the one before.
        stored_global: The global scale as it came, or None.
        global_form: What `stored_global` is: an "amax", a "multiplier" or a "divisor".
    """

    scheme: Scheme
    data: Array
    scales: Array
    shape: tuple[int, ...]
    dtype: str
    axis: str
    stored_global: Array | None
    global_form: str

    @classmethod
    def from_parts(
        cls,
        data: Array,
        scales: Array,
        scheme: str | Scheme,
        shape: Sequence[int],
        global_scale: Array | float | None = None,
        *,
        global_form: str = "multiplier",
        axis: str = "row",
        dtype: object = "float32",
    ) -> QuantizedTensor:
        """Wraps codes and scales without copying them, unless they are not contiguous.

        `global_scale` holds one value, or one for each row or equal run of rows.
        """
        check_type("global_form", global_form, str)
        check_type("axis", axis, str)
        sizes = tuple(integers_of("shape", shape))
        data, scales, global_scale = map(_contiguous, (data, scales, like_array(global_scale, data)))
        q = cls(
            schemes.scheme(scheme),
            data,
            scales,
            sizes,
            dtype_name("dtype", dtype),
            axis.lower(),
            global_scale,
            global_form.lower(),
        )
        _core.check_parts(q)
        return q

    @property
    def global_scale(self) -> Array | None:
        """The float32 factor above the block scales, or None."""
        return _core.global_multiplier(self)

    @property
    def device(self) -> Any:
        """That of the parts: "cpu" for NumPy's."""
        return getattr(self.data, "device", "cpu")

    def to(self, device: Any) -> QuantizedTensor:
        """The same PyTorch codes and scales on another device."""
        if not hasattr(self.data, "to"):
            raise ArgumentTypeError("to: the parts are NumPy arrays, expected PyTorch tensors")
        return _map_parts(self, lambda part: part.to(device=device))

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in (self.data, self.scales, self.stored_global) if part is not None)

    @property
    def T(self) -> QuantizedTensor:  # noqa: N802
        """A copy with the last two dimensions exchanged. Scales follow their elements, so no value changes."""
        data, scales = _core.transpose(self)
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        axis = "column" if self.axis == "row" else "row"
        return dataclasses.replace(self, data=data, scales=scales, shape=shape, axis=axis)

    def dequantize(self, dtype: object = "float32") -> Array:
        """The values, computed in float32 and rounded to `dtype`. A Hadamard transform is undone."""
        return _core.dequantize(self, dtype_name("dtype", dtype))

    def __reduce__(self) -> tuple[type[QuantizedTensor], tuple[Any, ...]]:
        apart = with_parts_apart(self)
        return QuantizedTensor, tuple(getattr(apart, field.name) for field in dataclasses.fields(self))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentTypeError("a QuantizedTensor is no array: use its dequantize(), or its data for the codes")

    def __repr__(self) -> str:
        name = str(self.scheme)
        return f"QuantizedTensor(shape={self.shape}, scheme={name!r}, axis={self.axis!r}, dtype={self.dtype!r})"


def _map_parts(q: QuantizedTensor, change: Callable[[Array], Array]) -> QuantizedTensor:
    parts = {name: getattr(q, name) for name in ("data", "scales", "stored_global")}
    return dataclasses.replace(q, **{name: change(part) for name, part in parts.items() if part is not None})


def with_parts_apart(q: QuantizedTensor) -> QuantizedTensor:
    """On a GPU the quantizer's results are views of one buffer, which `torch.save` and safetensors refuse."""
    if not hasattr(q.data, "untyped_storage") or q.data.untyped_storage() is not q.scales.untyped_storage():
        return q
    return _map_parts(q, lambda part: part.clone())


def _contiguous(part: Array) -> Array:
    if hasattr(part, "contiguous"):
        return part.contiguous()
    return part.copy() if hasattr(part, "flags") and not part.flags.c_contiguous else part
