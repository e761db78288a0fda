"""Stochastic gradient descent."""

from __future__ import annotations

import torch

from nybble import _core
from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.optimizers._base import Batch, FusedOptimizer, Group, Parameters, check_range


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`, with float32 arithmetic. Each `momentum_buffer` has its parameter's dtype.

    Args:
        wd_after_momentum: Keeps the weight decay out of the momentum.
        materialize_master_grads: A speed hint, which does nothing.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.
    """

    wd_after_momentum: bool

    def __init__(
        self,
        params: Parameters,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            check_range("FusedSGD", name, value)
        check_type("dampening", dampening, (int, float))
        if nesterov and (momentum == 0 or dampening != 0):
            raise ArgumentError("FusedSGD: nesterov is True, which needs a momentum above 0 and no dampening")
        defaults |= {"dampening": dampening, "nesterov": nesterov}
        super().__init__(params, defaults, set_grad_none, wd_after_momentum=wd_after_momentum)

    def _step_group(self, group: Group, gradient_scale: float) -> None:
        momentum = group["momentum"]
        first_steps, later_steps = Batch(), Batch()
        for parameter in group["params"]:
            if (grad := parameter.grad) is None:
                continue
            batch, buffer = later_steps, self.state[parameter].get("momentum_buffer") if momentum else None
            if momentum and buffer is None:
                batch, buffer = first_steps, torch.zeros_like(parameter)
                self.state[parameter]["momentum_buffer"] = buffer
            batch.add(parameter, grad, buffer, None, None)
        shared = gradient_scale, float(group["lr"]), group["weight_decay"], bool(self.wd_after_momentum), momentum
        for batch, dampening in ((first_steps, 0.0), (later_steps, group["dampening"])):
            batch.run(_core.sgd_step, *shared, dampening, bool(group["nesterov"]))
