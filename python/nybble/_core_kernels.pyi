# Stubs, on their way into _core.pyi.
from collections.abc import Sequence

class KernelCode:
    log: str
    ptx: str
    cubin: bytes

class Kernel:
    code: KernelCode
    def launch(
        self,
        grid: object,
        block: object,
        arguments: tuple[object, ...],
        shared_bytes: int,
        cooperative: bool,
        stream: int | None,
        default_gpu: int,
    ) -> None: ...
    def max_cooperative_blocks(self, gpu: int, block: object, shared_bytes: int) -> int: ...

class KernelModule:
    arch: str
    code: KernelCode
    def kernel(self, name: str) -> Kernel: ...
    def lto_ir(self) -> bytes: ...

def compile_kernels(
    source: tuple[bytes, bytes],
    include_dirs: Sequence[bytes],
    defines: dict[str, str],
    link: Sequence[tuple[bytes, bytes]],
    kernels: Sequence[str],
    arch: str,
    debug: bool,
    lineinfo: bool,
    relocatable: bool,
    sanitize: Sequence[str],
) -> KernelModule: ...
