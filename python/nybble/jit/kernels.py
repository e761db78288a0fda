"""Whole kernels in CUDA C++, on a GPU or on the CPU."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.jit._arguments import CPU, gpu_index, stream_handle

_FILE_SUFFIXES = (".cu", ".cuh", ".cpp", ".h", ".ptx", ".cubin", ".fatbin", ".ltoir", ".o", ".a")


class _Compiled:
    _native: _core.Kernel | _core.KernelModule
    _arch: str

    @property
    def ptx(self) -> str:
        """The PTX of the source, for `arch`. It has linked code too only if that is LTO-IR."""
        return self._gpu_code("ptx").ptx

    @property
    def cubin(self) -> bytes:
        """The machine code for `arch`, with all that is linked. Empty for a virtual one such as "compute_80"."""
        return self._gpu_code("cubin").cubin

    @property
    def log(self) -> str:
        """The compiler's warnings."""
        return self._native.code.log

    def _gpu_code(self, name: str) -> _core.KernelCode:
        if self._arch == "cpu":
            raise ArgumentError(f"arch is 'cpu', which has no {name}: expected an arch such as 'sm_90a'")
        return self._native.code

    def __deepcopy__(self, memo: object) -> _Compiled:
        return self  # nothing in it can change


class Kernel(_Compiled):
    """One `__global__` function of a `Module`. Any thread may launch it."""

    _native: _core.Kernel

    def __init__(self, native: _core.Kernel, name: str, arch: str) -> None:
        self._native, self._arch = native, arch
        self._default_gpu = CPU if arch == "cpu" else 0
        self.name = name

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: object,
        shared_bytes: int = 0,
        cooperative: bool = False,
        stream: object = None,
    ) -> None:
        """Runs the kernel on the device of its arrays: at once on the CPU, and else on a stream.

        Args:
            grid: Blocks, in up to three dimensions. An empty grid runs nothing.
            block: Threads in a block, in up to three dimensions.
            args: One for each parameter, checked against its type before the launch: a PyTorch, CuPy or NumPy array
                for a pointer or a `nybble::View`, a `QuantizedTensor` for a `nybble::QuantizedView`, a number, None
                for a null pointer, or the bytes of a struct.
            shared_bytes: The size of `extern __shared__` memory.
            cooperative: Keeps all blocks resident at once, which a grid sync needs. A launch that would hang, without
                this or with more than `max_cooperative_blocks`, is refused.
            stream: A stream or its handle. By default, the current one of the first array's framework.
        """
        handle = None if stream is None else stream_handle(stream)
        self._native.launch(grid, block, args, shared_bytes, cooperative, handle, self._default_gpu)

    def max_cooperative_blocks(self, block: int | Sequence[int], shared_bytes: int = 0, device: object = None) -> int:
        """The most blocks of a cooperative launch on `device`: by default GPU 0, or the CPU if `arch` is "cpu"."""
        gpu = self._default_gpu if device is None else gpu_index(device)
        return self._native.max_cooperative_blocks(gpu, block, shared_bytes)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"


class Module(_Compiled):
    """What `compile` returns. `module["name"]` and `module["name<nybble::E2M1, 32>"]` are its kernels."""

    _native: _core.KernelModule

    def __init__(self, native: _core.KernelModule) -> None:
        self._native, self._arch = native, native.arch
        self._kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        check_type("name", name, str)
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._native.kernel(name), name, self._arch)
        return self._kernels[name]

    @property
    def arch(self) -> str:
        """What it was compiled for first: "cpu", or a GPU's architecture."""
        return self._arch

    @property
    def lto_ir(self) -> bytes:
        """The source as LTO-IR, for another module's `link`."""
        return self._native.lto_ir()

    def __repr__(self) -> str:
        return f"Module(arch={self._arch!r})"


def compile(
    source: str | os.PathLike[str],
    *,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    defines: Mapping[str, str | float] | None = None,
    link: Sequence[str | bytes | os.PathLike[str]] = (),
    kernels: Sequence[str] = (),
    arch: str | None = None,
    debug: bool = False,
    lineinfo: bool = False,
    relocatable: bool = False,
    sanitize: Sequence[str] = (),
) -> Module:
    """Compiles CUDA C++ that can use nybble's number types, views and codecs. Results are kept on disk.

    Args:
        source: The text, or a file.
        include_dirs: Searched after nybble's headers, and before NYBBLE_JIT_INCLUDE_PATH and the CUDA toolkit.
        defines: Macros and their values.
        link: Files or contents with the device functions that `source` declares: CUDA C++, PTX, cubins or LTO-IR. The
            CPU can link only CUDA C++.
        kernels: Templates, or kernels in a namespace, to compile along with the plain kernels, whose `__device__`
            variables they then share. Any other is compiled by itself when it is looked up.
        arch: What to compile for now: "cpu", or a name such as "sm_90a", which needs no GPU. By default the first GPU,
            or else the CPU. A launch on another kind of device compiles for that.
        debug: Turns off optimisation, keeps names and lines for gdb and cuda-gdb, and checks the indices of views.
        lineinfo: Keeps source lines for a profiler.
        relocatable: Keeps device functions, so that `ptx` or `cubin` can go in another module's `link`.
        sanitize: On the CPU, any of "address" and "undefined".

    Raises:
        CompileError: With the compiler's log.
        DeviceError: If NVRTC or, for the CPU, a C++ compiler is missing.
    """
    for name, flag in (("debug", debug), ("lineinfo", lineinfo), ("relocatable", relocatable)):
        check_type(name, flag, bool)
    check_type("arch", arch or "", str)
    check_type("defines", defines or {}, Mapping)
    macros = {name: str(int(value) if isinstance(value, bool) else value) for name, value in (defines or {}).items()}
    _items("defines", list(macros), str)
    native = _core.compile_kernels(
        _read("source", source),
        [os.fsencode(folder) for folder in _items("include_dirs", include_dirs, str, os.PathLike)],
        macros,
        [_read("link", item) for item in _items("link", link, str, bytes, os.PathLike)],
        _items("kernels", kernels, str),
        arch or "",
        debug,
        lineinfo,
        relocatable,
        _items("sanitize", sanitize, str),
    )
    return Module(native)


def include_dir() -> str:
    """The folder of nybble's C++ headers, for nvcc, CuPy or numba-cuda."""
    return str(Path(_core.__file__).parent / "include")


def _items(name: str, items: object, *types: type) -> list[Any]:
    if not isinstance(items, list | tuple) or not all(isinstance(item, types) for item in items):
        raise ArgumentTypeError(
            f"{name} is {items!r:.200}, expected a list of {' or '.join(t.__name__ for t in types)}"
        )
    return list(items)


def _read(name: str, item: object) -> tuple[bytes, bytes]:
    """The content, and the path if there is one."""
    if isinstance(item, bytes):
        return item, b""
    if isinstance(item, str) and ("\n" in item or not item.endswith(_FILE_SUFFIXES)):
        return item.encode(errors="replace"), b""
    if not isinstance(item, str | os.PathLike):
        raise ArgumentTypeError(f"{name} is a {type(item).__name__}, expected text or a path")
    try:
        return Path(item).read_bytes(), os.fsencode(item)
    except OSError as error:
        raise ArgumentError(f"{name} is {os.fspath(item)!r}, expected a file: {error.strerror}") from None
