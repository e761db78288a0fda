"""Windows, padding, packed sequences and the KV cache on a GPU: one launch of PyTorch's FlashAttention.

The kernel takes sequences that follow one another without gaps. So each gap is passed as a sequence too, and its
results are then zeroed. The operators are called directly because `varlen_attn` has no dropout.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from nybble.pytorch.attention._common import check_holds
from nybble.pytorch.attention._problem import UNBOUNDED, Problem, Result
from nybble.pytorch.attention._spans import token_positions

Tensor = torch.Tensor


def has_kernel(query: Tensor) -> bool:
    channels = query.shape[-1]
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16) or channels % 8 or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    widest = 256 if major in (9, 10) or (major, minor) == (8, 0) else 192  # the others lack shared memory for backward
    return major >= 8 and channels <= widest and torch.backends.cuda.is_flash_attention_available()


def takes(problem: Problem) -> bool:
    query, key = problem.query, problem.key
    if not (has_kernel(query) and query.numel() and key.numel() and problem.dropout < 1 and problem.scale > 0):
        return False
    if problem.bias is not None or problem.slopes is not None or problem.needs_max_logit:
        return False
    # The kernel's diagonal ends at the bottom right.
    if problem.bottom_right or problem.left == problem.right == UNBOUNDED:
        return True
    if problem.query_spans is None or problem.key_spans is None:
        return query.shape[1] == key.shape[1]
    return torch.equal(problem.query_spans[1], problem.key_spans[1])


def _spans(problem: Problem) -> tuple[Tensor | None, Tensor | None]:
    return problem.query_spans, problem.query_spans if problem.key_spans is None else problem.key_spans


def _boundaries(spans: Tensor | None, x: Tensor) -> Tensor:
    rows, tokens = x.shape[:2]
    if spans is None:
        return torch.arange(0, (rows + 1) * tokens, tokens, dtype=torch.int32, device=x.device)
    starts_and_ends = spans.cumsum(0, dtype=torch.int32).T.flatten()
    # Clamped, so that wrong lengths cannot take the kernel outside the tensor.
    return F.pad(F.pad(starts_and_ends, (1, 0)), (0, 1), value=rows * tokens).clamp_(0, rows * tokens)


def _arguments(problem: Problem) -> tuple[list[Tensor], tuple[Any, ...], dict[str, Any]]:
    """What the two passes share: the operands, the arguments from `cum_seq_q` to `is_causal`, and the keywords."""
    query_spans, key_spans = _spans(problem)
    longest = problem.longest
    if not longest and query_spans is not None and key_spans is not None:
        longest = int(torch.maximum(query_spans[1], key_spans[1]).max())
    longest = max(longest, 2)  # told of 1, the kernel assumes that every sequence has exactly one query
    boundaries = _boundaries(query_spans, problem.query), _boundaries(key_spans, problem.key)
    is_causal = (problem.left, problem.right) == (UNBOUNDED, 0)
    return (
        [x.flatten(0, 1) for x in problem[:3]],
        (*boundaries, min(longest, max(problem.query.shape[1], 2)), longest, problem.dropout, is_causal),
        {"scale": problem.scale, "window_size_left": problem.left, "window_size_right": problem.right},
    )


def _gaps(spans: Tensor | None, tokens: int) -> Tensor | None:
    return None if spans is None else token_positions(spans, tokens) < 0


def _zeroed(x: Tensor, gaps: Tensor | None) -> Tensor:
    return (x if gaps is None else x.masked_fill_(gaps[:, None, None], 0)).contiguous()


def _check_longest(problem: Problem) -> None:
    """The kernel would leave the rest of a longer sequence unwritten."""
    query_spans, key_spans = _spans(problem)
    if query_spans is not None and key_spans is not None and problem.longest and not problem.is_cached:
        fits = (torch.maximum(query_spans[1], key_spans[1]) <= problem.longest).all()
        check_holds(fits, f"a sequence is longer than max_seqlen_q and max_seqlen_kv, which allow {problem.longest}")


def forward(problem: Problem) -> Result:
    _check_longest(problem)
    operands, arguments, options = _arguments(problem)
    if problem.is_cached and problem.key_spans is not None:
        options["seqused_k"] = F.pad(F.pad(problem.key_spans[1, :, None], (1, 0)).flatten(), (0, 1))
    out, log_sums, state, _, _ = torch.ops.aten._flash_attention_forward.default(
        *operands, *arguments, False, **options
    )
    gaps = _gaps(problem.query_spans, out.shape[0])
    if gaps is not None:
        log_sums.masked_fill_(gaps, 0)
    rows, tokens, heads, _ = problem.query.shape
    max_logit = log_sums.new_full((heads,), -torch.inf)
    out = _zeroed(out, gaps).view(problem.query.shape)
    return Result(out, log_sums.view(heads, rows, tokens), max_logit, state.view(torch.int64))


def backward(problem: Problem, grad: Tensor, out: Tensor, log_sums: Tensor, needs_bias_grad: bool) -> list[Tensor]:
    operands, arguments, options = _arguments(problem)
    state = grad.new_zeros(2, dtype=torch.int64) if problem.dropout_state is None else problem.dropout_state
    state = state.view(torch.uint64)
    grads = torch.ops.aten._flash_attention_backward.default(
        grad.flatten(0, 1), *operands, out.flatten(0, 1), log_sums.flatten(1), *arguments, state, state[0], **options
    )
    query_spans, key_spans = _spans(problem)
    query_gaps = _gaps(query_spans, grads[0].shape[0])
    key_gaps = query_gaps if key_spans is query_spans else _gaps(key_spans, grads[1].shape[0])
    gaps = query_gaps, key_gaps, key_gaps
    return [_zeroed(grads[i], gaps[i]).view(x.shape) for i, x in enumerate(problem[:3])]
