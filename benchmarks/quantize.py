"""The quantizer on bfloat16 out of cache, against a narrowing copy of the same tensor."""

import functools
import itertools
from collections.abc import Callable

import torch
from timing import Work, label, race, report

import nybble

SHAPES = [(8192, 8192), (4099, 11003), (65536, 768), (500_000, 100)]
POOL_BYTES = 512 << 20
EXTRA = {
    "nvfp4 stochastic": nybble.scheme("nvfp4", rounding="stochastic"),
    "nvfp4 hadamard": nybble.scheme("nvfp4", hadamard=True),
    "nvfp4 4-over-6": nybble.scheme("nvfp4", four_over_six="mae"),
}


def rotating(inputs: list[torch.Tensor], work: Callable[[torch.Tensor], object]) -> Work:
    """Each call takes the input that has been out of use the longest."""
    cycle = itertools.cycle(inputs)
    return lambda: work(next(cycle))


def torchao_peers() -> dict[str, Callable[[torch.Tensor], object]]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def mxfp8(x: torch.Tensor) -> object:
        return to_mx(x.flatten()[: x.numel() // 32 * 32].view(-1, 32), torch.float8_e4m3fn, 32)

    return {"torchao mxfp8": mxfp8, "torchao mxfp8, compiled": torch.compile(mxfp8, dynamic=False)}


def measure(shape: tuple[int, int]) -> dict[str, str]:
    first = torch.randn(shape, dtype=torch.bfloat16)
    inputs = [first.clone() for _ in range(POOL_BYTES // first.nbytes + 1)]
    out = torch.empty(shape, dtype=torch.uint8)  # reused, so that the copy pays for no page faults
    schemes = {name: nybble.scheme(name) for name in nybble.SCHEMES} | EXTRA
    works: dict[str, Callable[[torch.Tensor], object]] = {
        "copy": lambda x: out.copy_(x.view(torch.int16)),
        "read": lambda x: x.view(torch.int16).max(),
        **{name: functools.partial(nybble.quantize, scheme=scheme) for name, scheme in schemes.items()},
        "mxfp8 both ways": functools.partial(nybble.quantize_both, rowwise="mxfp8"),
    }
    times = race({name: rotating(inputs, work) for name, work in works.items()})
    times |= race({name: rotating(inputs, work) for name, work in torchao_peers().items()}, rounds=1)
    copy, read = times["copy"], times.pop("read")

    def cell(name: str, seconds: float) -> str:
        two_passes = name in schemes and (schemes[name].block == "tensor" or schemes[name].global_scope != "none")
        return f"{(copy + read * two_passes) / seconds:.2f}x ({first.numel() / seconds / 1e9:.1f})"

    return {name: cell(name, seconds) for name, seconds in times.items()}


def main() -> None:
    results = [measure(shape) for shape in SHAPES]
    report(
        "Quantize: speed over a narrowing copy's, plus a read's for a tensor-wide scale (G elements/s)",
        ["", *map(label, SHAPES)],
        [[name, *(result[name] for result in results)] for name in results[0]],
    )


if __name__ == "__main__":
    main()
