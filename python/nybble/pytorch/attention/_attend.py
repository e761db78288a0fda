"""Chooses a kernel for a problem, and gives it a backward pass.

What `scaled_dot_product_attention` can do without a square matrix goes straight there. The rest depends on lengths that
live in tensors, so the compiler sees it as one opaque operator. That keeps only its operands, its output and one number
for each softmax.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError
from nybble.pytorch.attention import _flash, _piecewise
from nybble.pytorch.attention._problem import SCHEMA, TENSOR_FIELDS, UNBOUNDED, Problem, Result
from nybble.pytorch.support.dtypes import autocast_dtype
from nybble.pytorch.support.operators import is_traced, refuse_second_derivative

Tensor = torch.Tensor

_FEW_SCORES = 2**16


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


def _forward(*fields: Any) -> tuple[Tensor, ...]:
    problem = Problem(*fields)
    with _without_autocast(problem.query):
        result = (_flash if _flash.takes(problem) else _piecewise).forward(problem)
    if problem.sinks is not None:
        # A sink only enlarges the denominator, so with the new one the kernels' backward passes hold as they are.
        sinks = problem.sinks.to(problem.sum_dtype)[:, None, None]
        result.out.mul_(torch.sigmoid(result.log_sums - sinks).permute(1, 2, 0)[..., None])
        torch.logaddexp(result.log_sums, sinks, out=result.log_sums)
    return tuple(result)


def _gradients(grad: Tensor, out: Tensor, log_sums: Tensor, needs_bias_grad: bool, *fields: Any) -> list[Tensor]:
    """Those of the queries, keys and values; then of the bias if it is needed; then of the sinks if there are any."""
    problem = Problem(*fields)
    if problem.is_cached:
        raise ArgumentError("attention with inference_params has no backward pass: the cache keeps no gradients")
    kernels = _flash if _flash.takes(problem) else _piecewise
    with _without_autocast(grad):
        grads: list[Tensor] = kernels.backward(problem, grad, out, log_sums, needs_bias_grad)
    if problem.sinks is not None:
        shares = (problem.sinks[:, None, None] - log_sums).exp_().permute(1, 2, 0)
        products = (grad.to(problem.sum_dtype) * out).sum(-1)
        grads.append((shares * products).sum((0, 1)).neg_().to(problem.sinks.dtype))
    return grads


# Both may read lengths on the host, which a replay of the compiler's own CUDA graphs would skip.
_forward_operator = torch.library.custom_op(
    "nybble::attention",
    _forward,
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded),
)
_gradients_operator = torch.library.custom_op(
    "nybble::attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor log_sums, bool needs_bias_grad, {SCHEMA}) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_forward_operator.register_fake
def _(*fields: Any) -> tuple[Tensor, ...]:
    return tuple(Result.blank(Problem(*fields)))


@_gradients_operator.register_fake
def _(grad: Tensor, out: Tensor, log_sums: Tensor, needs_bias_grad: bool, *fields: Any) -> list[Tensor]:
    problem = Problem(*fields)
    inputs = [*problem[:3], problem.bias if needs_bias_grad else None, problem.sinks]
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    problem, result = Problem(*inputs), Result(*output)
    if problem.dropout_state is not None:
        problem = problem._replace(dropout_state=result.dropout_state)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(result.out, result.log_sums, *problem[:TENSOR_FIELDS])
    ctx.settings = problem[TENSOR_FIELDS:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("attention")
    out, log_sums, *tensors = ctx.saved_tensors
    problem = Problem(*tensors, *ctx.settings)
    needs_bias_grad = ctx.needs_input_grad[Problem._fields.index("bias")]
    grads = (_gradients_operator if is_traced(grad) else _gradients)(grad, out, log_sums, needs_bias_grad, *problem)
    grad_bias, grad_sinks = grads[3] if needs_bias_grad else None, None if problem.sinks is None else grads[-1]
    return *grads[:3], grad_bias, grad_sinks, *[None] * (len(problem) - 5)


_forward_operator.register_autograd(_backward, setup_context=_setup_context)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, ...]:
        output = _forward(*fields)
        _setup_context(ctx, fields, output)
        return output

    backward = staticmethod(_backward)


def _causal_flag(problem: Problem) -> bool | None:
    """The `is_causal` that is all of the problem's masking, if there is one."""
    queries, keys = problem.query.shape[1], problem.key.shape[1]
    if problem.query_spans is not None or problem.left != UNBOUNDED:
        return None
    if problem.right == UNBOUNDED or (problem.bottom_right and queries == 1):
        return False
    return True if problem.right == 0 and (not problem.bottom_right or queries == keys) else None


def _suits_pytorch(problem: Problem, is_causal: bool) -> bool:
    """Whether `scaled_dot_product_attention` would do without its fallback, which keeps all the scores.

    A CPU's dropout always takes that, but on a few scores it is the quickest way.
    """
    query, key = problem.query, problem.key
    if problem.sinks is not None or problem.slopes is not None or problem.needs_max_logit:
        return False
    if query.numel() == 0 or key.numel() == 0 or (problem.is_cached and query.requires_grad):
        return False
    if query.is_cuda:
        is_masked_twice = is_causal and problem.bias is not None
        return query.dtype != torch.float64 and query.shape[-1] % 8 == 0 and problem.dropout < 1 and not is_masked_twice
    scores = query.shape[0] * query.shape[1] * query.shape[2] * key.shape[1]
    return problem.bias is None and (problem.dropout == 0 or (problem.dropout < 1 and scores <= _FEW_SCORES))


def _call_pytorch(problem: Problem, is_causal: bool) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (problem.query, problem.key, problem.value))
    is_cpu_kernel = query.is_cpu and problem.dropout == 0
    if is_cpu_kernel and key.shape[2] < _piecewise.FEWEST_UNMASKED_KEYS:
        mask = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu_(1 if is_causal else key.shape[2])
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=problem.scale, enable_gqa=True)
        return out.transpose(1, 2)
    if is_cpu_kernel and query.shape[2] == 1 and not is_causal:
        out = F.scaled_dot_product_attention(_piecewise.fold_heads(query, key), key, value, scale=problem.scale)
        return _piecewise.unfold_heads(out, query).transpose(1, 2)
    bias = None if problem.bias is None else problem.bias[..., : query.shape[2], : key.shape[2]].to(query.dtype)
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and query.is_cuda:
        # Only FlashAttention is sure to take groups, and it has no bias and no diagonal from the top left.
        is_flash = query.dtype != torch.float32 and query.shape[3] <= 192 and bias is None
        if not is_flash or (is_causal and query.shape[2] != key.shape[2]):
            key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    return F.scaled_dot_product_attention(
        query, key, value, bias, problem.dropout, is_causal, scale=problem.scale, enable_gqa=repeats > 1
    ).transpose(1, 2)


def attend(problem: Problem) -> tuple[Tensor, Tensor | None]:
    """The output, with the shape of the queries, and each head's largest score if it is needed."""
    if problem.left != UNBOUNDED and problem.left >= max(problem.query.shape[1], problem.key.shape[1]):
        problem = problem._replace(left=UNBOUNDED)
    is_causal = _causal_flag(problem)
    if is_causal is not None and _suits_pytorch(problem, is_causal):
        return _call_pytorch(problem, is_causal), None
    if problem.dropout:
        problem = problem._replace(dropout_state=torch.randint(2**63 - 1, (2,), device=problem.query.device))
    if is_traced(problem.query):
        out, _, max_logit, _ = _forward_operator(*problem)
    else:
        out, _, max_logit, _ = (_Attention.apply if torch.is_grad_enabled() else _forward)(*problem)
    return out, max_logit if problem.needs_max_logit else None
