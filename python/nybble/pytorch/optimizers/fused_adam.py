"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch

from nybble import _core
from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError
from nybble.pytorch.optimizers._base import Batch, FusedOptimizer, Group, Parameters, check_range
from nybble.pytorch.stored.tensor import QuantizedTensor

Tensor = torch.Tensor


def _is_its_own_master(parameter: Tensor) -> bool:
    return parameter.dtype == torch.float32 and not isinstance(parameter, QuantizedTensor)


def _most_precise_values(parameter: Tensor) -> Tensor:
    """A float32 copy, to start a master copy from."""
    if not isinstance(parameter, QuantizedTensor):
        return parameter.detach().to(torch.float32, copy=True)
    if parameter.master is not None:
        return parameter.master.to(torch.float32, copy=True)  # type: ignore[no-any-return]
    if (initial := parameter._store.initial) is not None and not parameter._store.is_rewritten:
        initial = initial.to(parameter.device, copy=True)
        if torch.equal(parameter._store.initial_codes(initial), parameter.codes):  # not overwritten
            return initial.float().contiguous()
    return parameter._store.dequantized(torch.float32)


class FusedAdam(FusedOptimizer):
    """AdamW, in float32 whatever the parameters' types. The count of steps is `param_groups[i]["step"]`.

    The state of a parameter is `exp_avg`, `exp_avg_sq` and perhaps `master_param`. A `QuantizedTensor` is quantized
    anew from `master_param` after each step. Without `master_weights`, it keeps a master copy in its nominal dtype.

    Args:
        amsgrad, capturable, master_weight_dtype, store_param_remainders: Must keep their defaults.
        adam_w_mode: False adds the weight decay to the gradient, as `torch.optim.Adam` does.
        master_weights: Updates a float32 copy of each 16-bit or quantized parameter, which is then rounded from it.
            That copy starts from `get_high_precision_init_val()` where there is one. Later writes to the parameter
            are lost, so load the optimizer's state whenever you load the model's.
        exp_avg_dtype, exp_avg_sq_dtype: float32 or bfloat16.
        use_decoupled_grad: Reads `parameter.decoupled_grad`, which may have any type, in place of `grad`.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.
    """

    adam_w_mode: bool
    master_weights: bool
    exp_avg_dtype: torch.dtype
    exp_avg_sq_dtype: torch.dtype
    use_decoupled_grad: bool
    capturable = store_param_remainders = False
    master_weight_dtype = torch.float32

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse_unless("FusedAdam", "amsgrad", amsgrad, False)
        refuse_unless("FusedAdam", "capturable", capturable, False)
        refuse_unless("FusedAdam", "master_weight_dtype", master_weight_dtype, torch.float32)
        refuse_unless("FusedAdam", "store_param_remainders", store_param_remainders, False)
        for name, dtype in (("exp_avg_dtype", exp_avg_dtype), ("exp_avg_sq_dtype", exp_avg_sq_dtype)):
            if dtype not in (torch.float32, torch.bfloat16):
                raise ArgumentError(f"FusedAdam: {name} is {dtype}, expected torch.float32 or torch.bfloat16")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            check_range("FusedAdam", name, value)
        check_type("betas", betas, (tuple, list))
        refuse_unless("FusedAdam", "the length of betas", len(betas), 2)
        for index, beta in enumerate(betas):
            check_range("FusedAdam", f"betas[{index}]", beta, end=1)
        super().__init__(
            params,
            {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            set_grad_none,
            adam_w_mode=adam_w_mode,
            master_weights=master_weights,
            exp_avg_dtype=exp_avg_dtype,
            exp_avg_sq_dtype=exp_avg_sq_dtype,
            use_decoupled_grad=use_decoupled_grad,
        )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        drops = self._drops_gradients(set_to_none)
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            grad = getattr(parameter, "decoupled_grad", None)
            parameter.decoupled_grad = None if drops or grad is None else grad.zero_()

    def initialize_state(self, param: Tensor, store_param_remainders: bool = False) -> None:
        """Creates whatever is missing of the state of `param`, as its first step would."""
        refuse_unless("FusedAdam", "store_param_remainders", store_param_remainders, False)
        state = self.state[param]
        for name in ("exp_avg", "exp_avg_sq"):
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=self._state_dtype(param, name))
        if self.master_weights and "master_param" not in state:
            state["master_param"] = param if _is_its_own_master(param) else _most_precise_values(param)

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """That state in float32: a copy only if it is kept in another type."""
        return self._state_named(param, state_name).float()

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Writes that state, in the type that it is kept in."""
        self._state_named(param, state_name).copy_(unscaled_state.detach())

    def _state_named(self, parameter: Tensor, name: str) -> Tensor:
        self.initialize_state(parameter)
        if name not in self.state[parameter]:
            raise ArgumentError(f"FusedAdam: state_name is {name!r}, expected one of {list(self.state[parameter])}")
        return self.state[parameter][name].detach()  # type: ignore[no-any-return]

    def _state_dtype(self, parameter: Tensor, name: str) -> torch.dtype:
        return {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}.get(name, torch.float32)

    def _loaded_state(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        if "step" in saved:
            raise ArgumentError(
                "load_state_dict: each parameter has a step, as in torch.optim; expected FusedAdam's state"
            )
        state = super()._loaded_state(parameter, saved)
        if "master_param" in state and not self.master_weights:
            raise ArgumentError("load_state_dict: the state has a master_param, but master_weights is False")
        if "master_param" in state and _is_its_own_master(parameter):
            state["master_param"] = parameter
        return state

    def _step_group(self, group: Group, gradient_scale: float) -> None:
        batch = Batch()
        for parameter in group["params"]:
            grad = getattr(parameter, "decoupled_grad", None) if self.use_decoupled_grad else parameter.grad
            if grad is None:
                continue
            state = self.state[parameter]
            if len(state) < 2 + self.master_weights:
                self.initialize_state(parameter)
            master = state["master_param"] if self.master_weights and not _is_its_own_master(parameter) else None
            batch.add(parameter, grad, state["exp_avg"], state["exp_avg_sq"], master)
        if batch.parameters:
            step = int(group.get("step", 0)) + 1
            shared = gradient_scale, float(group["lr"]), group["weight_decay"], bool(self.adam_w_mode)
            batch.run(
                _core.adam_step, *shared, *group["betas"], group["eps"], step if group["bias_correction"] else None
            )
            group["step"] = step
