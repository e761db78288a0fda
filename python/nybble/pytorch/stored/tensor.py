"""`te.QuantizedTensor`: a tensor that PyTorch sees as plain, and whose memory is codes and scales."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble import schemes
from nybble._arguments import check_type
from nybble.errors import NybbleError, ShapeError
from nybble.pytorch.stored.store import Store, key_of
from nybble.pytorch.support.dtypes import DTYPE_NAMES
from nybble.schemes import Scheme

Tensor = torch.Tensor
aten = torch.ops.aten

# These write values that do not depend on the old ones, so rounding them loses no update.
_OVERWRITES = frozenset(
    [
        *(aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_, aten.normal_, aten.uniform_),
        *(aten._foreach_copy_, aten._foreach_zero_),
    ]
)
_READ_NO_VALUES = frozenset(
    [
        *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
        *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
    ]
)


class QuantizedTensor(Tensor):
    """A tensor of any scheme that keeps only its row-wise codes and scales, and reports its nominal shape and dtype.

    Layers multiply by the codes. Any other operation reads the decoded values and gives a plain tensor. Views, `.data`,
    `detach` and `state_dict` share the codes; `clone` and `to` copy them.

    An overwrite, such as `copy_` or `normal_`, is quantized at once. Arithmetic in place, as by an optimizer, would
    lose every update below half a code's step. So the first such update makes a **master copy** in the nominal dtype,
    as does an overwrite of a parameter that has a gradient. From then on operations read and write that copy, the codes
    follow it, and the weight trains as a plain one does, in as much memory again. `FusedAdam(master_weights=True)` has
    its own and needs none. `drop_master` frees it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _store: Store
    _has_gradient = False  # of the parameter that this is a view or the `.data` of, when it was taken
    _in_state_dict = False
    _snapshot: Tensor | None = None

    @staticmethod
    def __new__(cls: type[QuantizedTensor], store: Store, view: Tensor | None = None) -> QuantizedTensor:
        """`view` gives the sizes and strides of a part of the store."""
        layout: dict[str, Any] = {"size": store.shape}
        if view is not None:
            layout = {"size": view.shape, "strides": view.stride(), "storage_offset": view.storage_offset()}
        self = Tensor._make_wrapper_subclass(cls, dtype=store.dtype, device=store.codes.device, **layout)
        self._store = store
        return self

    def __init__(self, store: Store, view: Tensor | None = None) -> None:
        pass

    @classmethod
    def from_values(cls, values: Tensor, scheme: str | Scheme) -> QuantizedTensor:
        """Quantizes a float32, bfloat16 or float16 tensor, whose dtype becomes the nominal one."""
        check_type("values", values, Tensor)
        store = Store.zeros(key_of(schemes.scheme(scheme)), values.shape, values.dtype, values.device)
        return cls(store).quantize_(values)

    @property
    def scheme(self) -> Scheme:
        return schemes.from_literal(self._store.key)

    @property
    def scheme_key(self) -> str:
        """Stands for `scheme` where only a literal can, as among an operator's arguments."""
        return self._store.key

    # These have no Python frame, which PyTorch 2.10 would try to compile while it reads them.
    codes: Any = property(
        operator.attrgetter("_store.codes"),
        doc="The codes and scales of the whole tensor, in one uint8 buffer that is the same on every device.",
    )
    master: Any = property(
        operator.attrgetter("_store.master"),
        doc="The unquantized copy that updates accumulate in, or None if there have been none.",
    )

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the codes stand for, by default in the nominal dtype. Gradients pass straight through."""
        return _Dequantize.apply(self, dtype)  # type: ignore[no-any-return]

    def quantize_(self, tensor: Tensor) -> QuantizedTensor:
        """Takes the values of `tensor`, rounded once from its own dtype, and drops any master copy."""
        check_type("tensor", tensor, Tensor)
        if tensor.shape != self.shape:
            raise ShapeError(f"quantize_: tensor has shape {list(tensor.shape)}, expected {list(self.shape)}")
        values = _values_of(tensor.detach())
        if self.is_whole:
            self._store.quantize(values.to(self.device, values.dtype if values.dtype in DTYPE_NAMES else torch.float32))
            torch.autograd.graph.increment_version(self)
        else:
            self.detach().copy_(values)
        self.drop_master()
        return self

    def keep_master(self) -> Tensor:
        """Makes the master copy now. A compiled optimizer needs that, since a graph cannot add memory to its input."""
        return self._store.keep_master()

    def drop_master(self) -> None:
        """Frees the master copy, and with it the part of past updates that has not yet changed a code."""
        self._store.master = None

    @property
    def get_high_precision_init_val(self) -> Callable[[], Tensor | None]:
        """Call it for a CPU copy of the first values. It exists only under `preserve_high_precision_init_val`."""
        return functools.partial(getattr, self._preserving_store(), "initial")

    @property
    def clear_high_precision_init_val(self) -> Callable[[], None]:
        """Call it to free that copy."""
        return functools.partial(setattr, self._preserving_store(), "initial", None)

    def _preserving_store(self) -> Store:
        if not self._store.preserves_initial:
            raise AttributeError("this weight was made without preserve_high_precision_init_val=True")
        return self._store

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        check_type("data", values, Tensor)
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            self.data.copy_(values.detach())
            return
        if not (isinstance(values, QuantizedTensor) and values.is_whole):
            values = QuantizedTensor.from_values(values, self.scheme)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self._store = values._store

    def _is_being_trained(self) -> bool:
        return self._has_gradient or (self.is_leaf and self.grad is not None)

    @property
    def is_whole(self) -> bool:
        """False for a view that picks or reorders elements."""
        return self.shape == self._store.shape and self.is_contiguous()

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole if self.is_whole else whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _addressable(self) -> Tensor:
        """Writers such as safetensors read a `state_dict` by address, so its values decode themselves when asked."""
        if self._snapshot is None:
            self._snapshot = _values_of(self)
        elif self._snapshot is not self.master:
            self._snapshot.copy_(_values_of(self))
        return self._snapshot

    def data_ptr(self) -> int:
        return self._addressable().data_ptr() if self._in_state_dict else super().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        if torch._guards.TracingContext.try_get() is not None:  # it would take this for an alias of its own codes
            return super().untyped_storage()
        return (self._addressable() if self._in_state_dict else self.codes).untyped_storage()

    def share_memory_(self) -> QuantizedTensor:
        """Shares the codes and any master copy. Processes that all update it need `keep_master` first."""
        for part in (self.codes, self.master):
            if part is not None:
                part.share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the values."""
        return _values_of(self.detach()).clone().numpy(force=force)

    def tolist(self) -> list[Any]:
        return _values_of(self.detach()).tolist()

    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.ndim == 0 else str(self), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"format={self.scheme.format!r}, block={self.scheme.block!r}, has_master={self.master is not None})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole:
            return _values_of(self.detach()).clone().__reduce_ex__(protocol)
        store, is_parameter = self._store, isinstance(self, torch.nn.Parameter)
        return _rebuild, (
            store.codes,
            store.key,
            store.shape,
            store.dtype,
            store.master,
            is_parameter,
            self.requires_grad,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """PyTorch copies a tensor that has an address by its storage, so this has none meanwhile."""
        in_state_dict, self._in_state_dict, self._snapshot = self._in_state_dict, False, None
        try:
            result: QuantizedTensor = super().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        finally:
            self._in_state_dict = in_state_dict
        result._in_state_dict = in_state_dict
        return result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        store = self._store
        names = ["codes"] if store.master is None else ["codes", "master"]
        return names, (store.key, store.shape, store.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], layout: Any, size: Any, stride: Any) -> QuantizedTensor:
        key, shape, dtype, offset = layout
        store = Store(parts["codes"], key, shape, dtype, parts.get("master"))
        return QuantizedTensor(store, _outline(store).as_strided(size, stride, offset))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves these whole
            return result
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        if args and isinstance(args[0], QuantizedTensor):
            if func.is_view and func is not aten.view.dtype:
                return _view(func, args, kwargs)
            if (result := _without_decoding(func, args, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(QuantizedTensor, _values_of, (args, kwargs))
        return func(*args, **kwargs)


def _rebuild(
    codes: Tensor,
    key: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    master: Tensor | None,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    """Saved states call this by its module and name, which must therefore stay."""
    tensor = QuantizedTensor(Store(codes, key, shape, dtype, master))
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_rebuild])


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: QuantizedTensor, dtype: torch.dtype | None) -> Tensor:
        values = tensor._store.dequantized(dtype)
        return values if tensor.is_whole else tensor._part_of(values).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _values_of(tensor: Tensor) -> Tensor:
    return tensor._part_of(tensor._store.values()) if isinstance(tensor, QuantizedTensor) else tensor


def _outline(store: Store) -> Tensor:
    return torch.empty(store.shape, dtype=store.dtype, device="meta")


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0]

    def alias(layout: Tensor) -> QuantizedTensor:
        result = QuantizedTensor(source._store, layout)
        result._has_gradient = source._is_being_trained()
        return result

    # Autograd gives a view the version counter of its source, and an inference tensor cannot take one.
    leaves_inference = torch.is_inference_mode_enabled() and not source.is_inference()
    with torch.inference_mode(False) if leaves_inference else contextlib.nullcontext():
        if func in (aten.detach.default, aten.alias.default):
            return alias(source)
        with torch.utils._python_dispatch._disable_current_modes():
            views = func(source._part_of(_outline(source._store)), *args[1:], **kwargs)
        return tree_map_only(Tensor, alias, views)


def _without_decoding(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operation that copies the codes, or needs only the shape."""
    source, store = args[0], args[0]._store
    dtype, device = kwargs.get("dtype") or source.dtype, kwargs.get("device") or source.device
    if source.is_whole and dtype in DTYPE_NAMES:
        if func in (aten.clone.default, aten._to_copy.default):
            result = QuantizedTensor(store.copy(dtype, device))
            result._in_state_dict = source._in_state_dict
            return result
        if func is aten.empty_like.default and kwargs.get("device") is not None:  # as from `Module.to_empty`
            result = QuantizedTensor(Store.zeros(store.key, store.shape, dtype, device))
            result._store.preserves_initial = store.preserves_initial
            return result
    if func.overloadpacket in _READ_NO_VALUES:
        return func(store.codes.new_empty((), dtype=source.dtype).expand(source.shape), *args[1:], **kwargs)  # type: ignore[no-any-return]
    return None


def _is_like(target: Any, source: Any) -> bool:
    return all(isinstance(tensor, QuantizedTensor) and tensor.is_whole for tensor in (target, source)) and (
        target.scheme_key,
        target.shape,
    ) == (source.scheme_key, source.shape)


def _write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operation on the values, and quantizes those that it has written to."""
    if func is aten.copy_.default and _is_like(*args[:2]):
        if args[0]._store is not args[1]._store:
            args[0]._store.assign(args[1]._store)
        return args[0]
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    targets = [tensor for tensor in tree_leaves(written) if isinstance(tensor, QuantizedTensor)]
    if targets and torch.Tag.inplace_view in func.tags:
        raise NybbleError(f"{func} would change the shape of a QuantizedTensor in place: use its out-of-place form")

    values: dict[Store, Tensor] = {}
    for target in targets:
        store = target._store
        if store.master is None and func is aten.erfinv_.default:
            raise NybbleError(
                "erfinv_ would magnify the rounding of a QuantizedTensor, as in a trunc_normal_ that starts with "
                "uniform_: pass that as init_method, or fill a plain tensor and copy_ it"
            )
        if store.master is None and (func.overloadpacket not in _OVERWRITES or target._is_being_trained()):
            if torch.compiler.is_compiling():
                raise NybbleError(
                    "a compiled update of a QuantizedTensor needs a master copy: call keep_master() first"
                )
            store.keep_master()
        values[store] = store.values()

    def plain(tensor: QuantizedTensor) -> Tensor:
        return tensor._part_of(values[tensor._store]) if tensor._store in values else _values_of(tensor)

    plain_args, plain_kwargs = tree_map_only(QuantizedTensor, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for store, new_values in values.items():
        store.quantize(new_values)
        store.is_rewritten = True
    if not targets or result is None:
        return result
    return written[0] if len(func._schema.returns) == 1 else tuple(written)
