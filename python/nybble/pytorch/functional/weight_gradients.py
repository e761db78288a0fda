"""Weight gradients that go around autograd: into `weight.main_grad`, or not until `backward_dw`."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nybble import _core
from nybble._plan import Plan
from nybble.errors import ArgumentError, NybbleError, ShapeError
from nybble.pytorch.functional import plain_passes
from nybble.pytorch.functional.operands import Form
from nybble.pytorch.support import autograd_state as autograd

Tensor = torch.Tensor


class Products(NamedTuple):
    """Each expert's output gradient and input: column-wise buffers, or plain matrices if there is no plan."""

    plan: Plan | None
    grads: Sequence[Tensor]
    inputs: Sequence[Tensor]
    tokens: Sequence[int]

    def write(self, outs: Sequence[Tensor | None], adds: Sequence[bool], in_float32: bool) -> None:
        """With `in_float32`, sums reach `outs` without first being rounded to the type of plain operands."""
        every = zip(self.grads, self.inputs, self.tokens, outs, adds, strict=True)
        entries = [(grad, x, tokens, out, add) for grad, x, tokens, out, add in every if out is not None]
        if self.plan is None and not in_float32:
            plain_passes.multiply_each([(grad.t(), x.t(), out, None) for grad, x, _, out, _ in entries])
        elif entries:
            _core.weight_gradients(None if self.plan is None else self.plan.native, entries)

    def deliver(self, weights: Sequence[Tensor], adds: Sequence[bool] | None) -> None:
        """To each `main_grad`, where `adds` say whether to keep what is there, or without them to each `grad`."""
        to_main = adds is not None
        adds = adds or [False] * len(weights)
        outs = [(_main_grad(w) if to_main else torch.empty_like(w)) if w.requires_grad else None for w in weights]
        if weights[0].ndim == 3:
            self.write([] if outs[0] is None else outs[0].unbind(), [adds[0]] * len(self.tokens), to_main)
        elif len(weights) == len(self.tokens):
            self.write(outs, adds, to_main)
        else:  # the rows of one matrix
            rows = [len(weight) for weight in weights]
            whole = weights[0].new_empty(sum(rows), weights[0].shape[1], dtype=torch.float32 if to_main else None)
            self.write([whole], [False], to_main)
            for out, part, add in zip(outs, whole.split_with_sizes(rows), adds, strict=True):
                if out is not None:
                    (out.add_ if add else out.copy_)(part)
        for weight, out in zip(weights, outs, strict=True):
            if not to_main and out is not None:
                weight.grad = out if weight.grad is None else weight.grad.add_(out)


def _main_grad(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ArgumentError("fuse_wgrad_accumulation is True, but weight.main_grad is not set, expected a tensor")
    if main_grad.shape != weight.shape:
        raise ShapeError(f"weight.main_grad has shape {list(main_grad.shape)}, expected {list(weight.shape)}")
    return main_grad


class _BackwardPass:
    """One weight's view of the outermost running backward pass. Only that pass keeps it alive."""

    def __init__(self) -> None:
        self.has_written = self.has_ended = False

    def __call__(self) -> None:
        self.has_ended = True


_passes: weakref.WeakValueDictionary[int, _BackwardPass] = weakref.WeakValueDictionary()


def _running_pass(weight: Tensor) -> _BackwardPass:
    found = _passes.get(id(weight))
    if found is None or found.has_ended:
        found = _passes[id(weight)] = _BackwardPass()
        if autograd.backward_pass_id() != -1:
            autograd.after_backward_pass(found)
    return found


class WeightGradients:
    """Overwriting a `main_grad` drops only what earlier backward passes left, so a weight may be used many times."""

    def __init__(self) -> None:
        self.deferred: collections.deque[tuple[Products, Sequence[Tensor], Sequence[bool] | None]] = collections.deque()
        self.owes_overwrite = False  # a first micro-batch has begun, and a later call's gradient may come first

    def expect(self, form: Form, weights: Sequence[Tensor]) -> None:
        """For each forward pass that accumulates."""
        self.owes_overwrite |= bool(form.is_first_microbatch)
        if autograd.backward_pass_id() != -1:  # a recompute, whose gradients may come in an inner pass
            for weight in weights:
                _running_pass(weight)

    def take(self, form: Form, weights: Sequence[Tensor], products: Products) -> None:
        adds = None
        if form.accumulates:
            is_first, self.owes_overwrite = form.is_first_microbatch or self.owes_overwrite, False
            adds = []
            for weight in weights:
                running = _running_pass(weight)
                adds.append(running.has_written or not (is_first or getattr(weight, "overwrite_main_grad", False)))
                running.has_written = True
                if hasattr(weight, "grad_added_to_main_grad"):
                    weight.grad_added_to_main_grad = True
        if form.defers:
            self.deferred.append((products, weights, adds))
        else:
            products.deliver(weights, adds)

    def compute_oldest(self) -> None:
        if not self.deferred:
            raise NybbleError("backward_dw: no weight gradient is waiting, expected one call after each backward pass")
        products, weights, adds = self.deferred.popleft()
        with torch.no_grad():
            products.deliver(weights, adds)
