"""Between E4M3 and AMD's E4M3FNUZ, without rounding: the same bits mean half as much there, so scales double."""

from __future__ import annotations

import torch

from nybble.schemes import Scheme

_NEGATIVE_ZERO = _FNUZ_NAN = 0x80
_NAN = 0x7F


def convert(part: str, x: torch.Tensor, scheme: Scheme, form: str, *, back: bool = False) -> torch.Tensor:
    """One of the tensors of a weight, or the input scale, whose `scheme` has the OCP formats."""
    if {"codes": scheme.format, "scales": scheme.scale_format}.get(part) == "e4m3":
        if back:
            return x.masked_fill(x == _FNUZ_NAN, _NAN)
        return x.masked_fill(x == _NEGATIVE_ZERO, 0).masked_fill_(x & _NAN == _NAN, _FNUZ_NAN)
    if part == "codes" or "e4m3" not in (scheme.format, scheme.scale_format):
        return x
    if x.dtype == torch.uint8:  # E8M0, whose largest value doubles to NaN
        return x - 1 if back else x + 1
    return x / 2 if back != (form == "divisor") else x * 2
