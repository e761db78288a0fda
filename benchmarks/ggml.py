"""ggml's product of quantized weights and float32 tokens, through its C interface.

The libraries are those of `llama-cpp-python`, built from source for this machine, or those in the folder $GGML_LIB.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

TYPES = {"float32": 0, "mxfp4": 39, "nvfp4": 40}


class _InitParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _library() -> ctypes.CDLL:
    folder = os.environ.get("GGML_LIB") or Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    ctypes.CDLL(f"{folder}/libggml-base.so", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(f"{folder}/libggml-cpu.so")


def _call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    function = getattr(_library(), f"ggml_{name}")
    function.restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


def _buffer_type(repacked: bool) -> c_void_p:
    if not repacked:
        return _call("backend_cpu_buffer_type")
    registry = _call("backend_cpu_reg")
    address = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)
    types = extras(_call("backend_reg_dev_get", registry, c_size_t(0)))
    return next(c_void_p(t) for t in types if b"REPACK" in _call("backend_buft_name", c_void_p(t), result=c_char_p))


def _tensor(values: torch.Tensor, kind: str, shape: tuple[int, int], repacked: bool = False) -> c_void_p:
    context = _call("init", _InitParameters(1 << 12, None, True))
    tensor = _call("new_tensor_2d", context, TYPES[kind], c_int64(shape[1]), c_int64(shape[0]))
    _call("backend_alloc_ctx_tensors_from_buft", context, _buffer_type(repacked))
    _call("backend_tensor_set", tensor, c_void_p(values.data_ptr()), c_size_t(0), c_size_t(values.nbytes))
    return tensor


def weights(w: torch.Tensor, kind: str, copies: int, repacked: bool) -> list[c_void_p]:
    """Copies of a float32 matrix, quantized. With `repacked` they are in the layout of ggml's fastest kernels."""
    rows, cols = map(c_int64, w.shape)
    codes = torch.empty(len(w) * _call("row_size", TYPES[kind], cols, result=c_size_t), dtype=torch.uint8)
    _call(
        "quantize_chunk", TYPES[kind], c_void_p(w.data_ptr()), c_void_p(codes.data_ptr()), c_int64(0), rows, cols, None
    )
    return [_tensor(codes, kind, w.shape, repacked) for _ in range(copies)]


def product(x: torch.Tensor, matrices: list[c_void_p]) -> Callable[[], object]:
    """One graph that multiplies `x` by each, so that ggml pays for its threads and for Python only once."""
    backend = _call("backend_cpu_init")
    _call("backend_cpu_set_n_threads", backend, torch.get_num_threads())
    context = _call("init", _InitParameters(1 << 22, None, True))
    graph, tokens = _call("new_graph", context), _tensor(x.float(), "float32", x.shape)
    for matrix in matrices:
        _call("build_forward_expand", graph, _call("mul_mat", context, matrix, tokens))
    _call("backend_alloc_ctx_tensors", context, backend)
    return functools.partial(_call, "backend_graph_compute", backend, graph, result=c_int)
