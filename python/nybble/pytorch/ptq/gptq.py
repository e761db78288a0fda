"""GPTQ: rounds a weight so that its products with the inputs that it really sees err least."""

from __future__ import annotations

from typing import NamedTuple

import torch

from nybble.errors import ArgumentError

Tensor = torch.Tensor

_DAMPINGS = (0.01, 0.1, 1.0)


class Feedback(NamedTuple):
    """The arguments of `nybble.fitting.recode`."""

    factors: Tensor
    order: list[int]


def error_feedback(hessian: Tensor) -> Feedback:
    """From the sum of `x.T @ x` over a layer's inputs. The columns with the largest inputs go first.

    With the Hessian as U Uᵀ, U upper triangular, the output's error is |(rounded - w) U|. Rounding column j after it
    gains U[i, j] / U[j, j] of the error of each earlier column i makes term j of that least. This is GPTQ's result in
    the form that QuIP gives it, which takes one factorisation where GPTQ takes two and an inverse.
    """
    diagonal = hessian.diagonal()
    backwards = diagonal.argsort(stable=True)
    permuted = hessian[backwards.unsqueeze(1), backwards]
    mean = diagonal.mean().item() or 1.0
    for damping in _DAMPINGS:
        permuted.diagonal().copy_(diagonal[backwards] + damping * mean)
        lower, failed = torch.linalg.cholesky_ex(permuted)
        if not failed:
            factors = lower.div_(lower.diagonal().clone()).T.flip(0, 1).contiguous()
            return Feedback(factors, backwards.flip(0).tolist())
    raise ArgumentError("the calibration inputs are not finite")
