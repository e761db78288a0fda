"""The inputs that every feature gets."""

import dataclasses
import functools
import math

import torch

TOKENS = (1, 10, 100, 1000, 10_000, 100_000)
PRIMES_NEAR = {128: (131, 127), 256: (257, 251), 512: (509, 521), 1024: (1031, 1019)}


@dataclasses.dataclass(frozen=True)
class Input:
    """A matrix of `rows` tokens and `cols` features, which a product turns into `outs` features."""

    rows: int
    cols: int
    outs: int
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"

    def tensor(self, widen: float = 1) -> torch.Tensor:
        """With `widen` times the columns."""
        cols = int(self.cols * widen)
        if self.layout == "transposed":
            return normal((cols, self.rows), self.dtype).T
        if self.layout == "strided":
            return normal((self.rows, 2 * cols), self.dtype)[:, ::2]
        return normal((self.rows, cols), self.dtype)

    def weight(self) -> torch.Tensor:
        return normal((self.outs, self.cols), self.dtype).clone()

    @property
    def fastest_dtype(self) -> torch.dtype:
        """That of a peer's products: PyTorch's 16-bit ones are very slow without instructions for them."""
        has_bfloat16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
        return self.dtype if self.dtype == torch.bfloat16 and has_bfloat16 else torch.float32


@functools.lru_cache(maxsize=64)
def _normal(count: int, dtype: torch.dtype) -> torch.Tensor:
    values = torch.randn(min(count, 1_000_003), generator=torch.Generator().manual_seed(0)).to(dtype)
    return values.repeat(math.ceil(count / len(values)))[:count]  # drawing them all would take longer than the survey


def normal(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Cases share the memory, so none may write to it."""
    return _normal(math.prod(shape), dtype).view(shape).detach()


def inputs(width: int, most_tokens: int = TOKENS[-1], without: tuple[str, ...] = ()) -> dict[str, Input]:
    square = Input(1024, width, width)
    table = {f"{rows} tokens": Input(rows, width, width) for rows in TOKENS if rows <= most_tokens} | {
        "round": square,
        "odd": Input(1021, *PRIMES_NEAR[width]),
        "small round": Input(64, 128, 128),
        "small odd": Input(61, *PRIMES_NEAR[128]),
        "tall": Input(100_003, 40, 24),
        "flat": Input(7, 50_021, 40),
        "transposed": dataclasses.replace(square, layout="transposed"),
        "strided": dataclasses.replace(square, layout="strided"),
        "float32": dataclasses.replace(square, dtype=torch.float32),
        "float16": dataclasses.replace(square, dtype=torch.float16),
    }
    return {name: case for name, case in table.items() if name not in without}


def only(table: dict[str, Input], *names: str) -> dict[str, Input]:
    return {name: table[name] for name in names}
