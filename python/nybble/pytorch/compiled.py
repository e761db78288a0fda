"""The two passes as PyTorch operators, for `torch.compile`. An absent tensor crosses as an empty one."""

from typing import Any

import torch

from nybble._plan import plan_for
from nybble.pytorch.state import DTYPE_NAMES, LayerState, gradient_layout
from nybble.schemes import WHOLE_BLOCKS, Scheme

Tensor = torch.Tensor

# They keep state in Python, which a replay of the compiler's own CUDA graphs would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _or_empty(tensors: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first, second, third = (like.new_empty(0, dtype=torch.uint8) if t is None else t for t in tensors)
    return first, second, third


@torch.library.custom_op("nybble::linear_forward", mutates_args=(), tags=_TAGS)
def linear_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    handle: Tensor,
    key: str,
    out_dtype: torch.dtype,
    grad_enabled: bool,
    training: bool,
    needs_input_grad: bool,
    needs_weight_grad: bool,
    is_first_microbatch: bool | None,
) -> tuple[Tensor, Tensor, Tensor]:
    plan = plan_for(key)
    state = LayerState.of(handle, plan)
    call = state.begin(x.device, grad_enabled, training, plan)
    assert call is not None
    y, saved_input, saved_weight = state.forward(
        call, x, weight, bias, DTYPE_NAMES[out_dtype], needs_input_grad, needs_weight_grad, is_first_microbatch
    )
    if is_first_microbatch is not None and saved_weight is not None:
        saved_weight = saved_weight.clone()  # the compiler may reuse an output's memory, and the cache needs it
    return _or_empty((y, saved_input, saved_weight), x)


def _ceil_div(size: Any, step: int) -> Any:
    return (size + step - 1) // step


def _round_up(size: Any, step: int) -> Any:
    return _ceil_div(size, step) * step


def columnwise_nbytes(scheme: Scheme, depth: Any, lines: Any, packed: bool) -> Any:
    """The size of `QuantizedTensor::buffer()` for a [depth, lines] matrix, in arithmetic that takes symbolic sizes."""
    across, along = WHOLE_BLOCKS[scheme.block] if isinstance(scheme.block, str) else scheme.block
    per_byte = 2 if scheme.format == "e2m1" else 1
    scale_bytes = 4 if scheme.scale_format == "float32" else 1
    depth = _round_up(depth, 16) if scheme.hadamard else depth
    scale_lines = _ceil_div(lines, across) if across else 1
    blocks = _ceil_div(depth, along) if along else 1
    codes = depth * _ceil_div(lines, per_byte)
    if packed:
        codes = _round_up(lines, 16) * (_round_up(depth, min(max(along, 32), 128)) // per_byte)
        if scale_bytes == 1 and 0 < along <= 32:
            scale_lines, blocks = _round_up(lines, 128), _round_up(blocks, 4)
        elif across == 1:
            scale_lines = _round_up(lines, 16)
        elif across:
            blocks = _round_up(blocks, 4)
    nbytes = _round_up(codes, 16) + scale_lines * blocks * scale_bytes
    if scheme.global_scope == "none":
        return nbytes
    return _round_up(nbytes, 16) + 4 * (lines if scheme.global_scope == "row" else 1)


@linear_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, handle: Any, key: str, out_dtype: torch.dtype, *flags: Any) -> Any:
    needs_input_grad, needs_weight_grad = flags[2:4]
    schemes = plan_for(key).schemes
    tokens = x.shape[:-1].numel() if x.ndim == 1 else x.flatten(0, -2).shape[0]
    input_bytes = columnwise_nbytes(schemes["input"][1], tokens, x.shape[-1], x.is_cuda) if needs_weight_grad else 0
    weight_bytes = (
        columnwise_nbytes(schemes["weight"][1], weight.shape[0], x.shape[-1], x.is_cuda) if needs_input_grad else 0
    )
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)
    return y, x.new_empty(input_bytes, dtype=torch.uint8), x.new_empty(weight_bytes, dtype=torch.uint8)


@torch.library.custom_op("nybble::linear_backward", mutates_args=(), tags=_TAGS)
def linear_backward(
    grad: Tensor,
    saved_input: Tensor | None,
    saved_weight: Tensor | None,
    handle: Tensor,
    key: str,
    in_features: int,
    input_dtype: str,
    weight_dtype: str,
    bias_dtype: str | None,
    column_major: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = (in_features, input_dtype, weight_dtype, bias_dtype, column_major)
    plan = plan_for(key)
    return _or_empty(LayerState.of(handle, plan).backward(plan, False, grad, saved_input, saved_weight, layout), grad)


@linear_backward.register_fake
def _(grad: Tensor, saved_input: Any, saved_weight: Any, handle: Any, key: str, *layout: Any) -> Any:
    in_features, input_dtype, weight_dtype, bias_dtype, column_major = layout
    out_features = grad.shape[-1]
    dx = dw = db = None
    if saved_weight is not None:
        dx = grad.new_empty((*grad.shape[:-1], in_features), dtype=getattr(torch, input_dtype))
    if saved_input is not None:
        shape = (in_features, out_features) if column_major else (out_features, in_features)
        dw = grad.new_empty(shape, dtype=getattr(torch, weight_dtype))
        dw = dw.t() if column_major else dw
    if bias_dtype is not None:
        db = grad.new_empty(out_features, dtype=getattr(torch, bias_dtype))
    return _or_empty((dx, dw, db), grad)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, handle, ctx.key, _, _, _, needs_input_grad, needs_weight_grad, _ = inputs
    ctx.save_for_backward(output[1] if needs_weight_grad else None, output[2] if needs_input_grad else None, handle)
    ctx.layout = gradient_layout(x, weight, bias)


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved_input, saved_weight, handle = ctx.saved_tensors
    gradients = linear_backward(grad, saved_input, saved_weight, handle, ctx.key, *ctx.layout)
    return *(None if gradient.dtype == torch.uint8 else gradient for gradient in gradients), *[None] * 8


linear_forward.register_autograd(_backward, setup_context=_setup_context)
