"""A traced function on PyTorch's tensors."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from nybble import schemes
from nybble._arguments import seed_for
from nybble.errors import ArgumentTypeError
from nybble.jit.tracing.evaluation import evaluate
from nybble.jit.tracing.flat import Layout, flatten, unflatten
from nybble.jit.tracing.registry import derivative_path, key_at
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor


def call(
    name: str,
    key: str,
    arguments: Sequence[Any],
    like: Tensor,
    dtype: str | None,
    out_scheme: str | Scheme | None,
    seed: int | None,
) -> Any:
    """`like` is one of the tensors."""
    inputs: list[Tensor | QuantizedTensor] = []
    requires_grad = False
    for x in arguments:
        if isinstance(x, Tensor):
            requires_grad = requires_grad or x.requires_grad
            inputs.append(x)
        else:
            inputs.append(_as_input(name, len(inputs), x, like))
    if out_scheme is None:
        if _needs_operator(like) or (requires_grad and torch.is_grad_enabled()):
            return _run_recording(key, *flatten(inputs), dtype)
        return evaluate(key, inputs, dtype)
    if _needs_operator(like):
        import nybble.jit.tracing.operators as operators

        return operators.quantized_result(key, inputs, like, dtype, out_scheme, seed)
    scheme = schemes.scheme(out_scheme)
    return evaluate(key, inputs, dtype, scheme, seed_for(like, seed, scheme.rounding == "stochastic"))


def _as_input(name: str, position: int, x: Any, like: Tensor) -> Any:
    if isinstance(x, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)):
        return like.new_ones((), dtype=torch.float32) * x
    if isinstance(x, QuantizedTensor) and isinstance(x.data, Tensor):
        return x
    raise ArgumentTypeError(
        f"{name}: argument {position + 1} is a {type(x).__name__}, expected a number, or PyTorch's like the first"
    )


def _needs_operator(like: Tensor) -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or like.is_meta


def _run(path: str, tensors: Sequence[Tensor], layout: Layout, dtype: str | None) -> Any:
    if not _needs_operator(tensors[0]):
        return evaluate(key_at(path), unflatten(tensors, *layout), dtype)
    import nybble.jit.tracing.operators as operators

    return operators.jit_function(list(tensors), *layout, path, dtype)


def _run_recording(path: str, tensors: Sequence[Tensor], layout: Layout, dtype: str | None) -> Any:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        if torch.compiler.is_compiling():  # which refuses a tensor that comes twice
            tensors = [x.view_as(x) for x in tensors]
        return _Evaluate.apply((path, layout, dtype), *tensors)
    return _run(path, tensors, layout, dtype)


class _Evaluate(torch.autograd.Function):
    """Saves only the inputs. Each gradient is another traced function, and so has gradients of its own."""

    @staticmethod
    def forward(ctx: Any, how: tuple[str, Layout, str | None], *tensors: Tensor) -> Any:
        path, layout, dtype = how
        ctx.save_for_backward(*tensors)
        ctx.path, ctx.layout = path, layout
        return _run(path, tensors, layout, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, layout = ctx.saved_tensors, ctx.layout
        gradients: list[Tensor | None] = [None] * (len(tensors) + 1)
        for i, x in enumerate(tensors):
            if ctx.needs_input_grad[i + 1]:
                dtype = str(x.dtype).removeprefix("torch.") if x.shape == grad.shape else "float32"
                each = _run_recording(derivative_path(ctx.path, i - layout[0]), [*tensors, grad], layout, dtype)
                gradients[i + 1] = each.sum_to_size(x.shape).to(x.dtype)
        return tuple(gradients)
