"""Example arguments for the cases. Each function returns the maker of one shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opassay.data.cases import Inputs
from opassay_kernels.scaled_mm.reference import quantised

FLOATS = ["fp32", "fp16", "bf16"]


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def activations(*shape: int) -> Inputs:
    """For a GLU whose result has this shape. The values are wide enough to reach GPT-OSS's clamps."""
    return lambda: (4 * normal(*shape[:-1], 2 * shape[-1]),)


def frequencies(width: int, base: float = 10_000.0) -> Tensor:
    return base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)


def rotation(
    shape: tuple[int, int, int, int], layout: str, *, full: bool, axes: Sequence[int] = (), base: float = 10_000.0
) -> Inputs:
    """`x` of `[B, H, L, S]` as attention leaves it, a view of `[B, L, H, S]`, with tables of `[B, 1, L, W]`.

    `axes` are the rotated widths of the position axes; by default one axis rotates everything.
    """

    def make() -> tuple[Tensor, ...]:
        batch, heads, length, features = shape
        # Position 0 rotates nothing and hides every fault. So each sequence, and each axis, starts elsewhere.
        positions = torch.arange(length) + 100 + 37 * torch.arange(batch)[:, None, None]
        angles = torch.cat(
            [(positions[..., None] + 11 * i) * frequencies(width, base) for i, width in enumerate(axes or [features])],
            -1,
        )
        if full:
            angles = angles.tile(2) if layout == "half" else angles.repeat_interleave(2, -1)
        return normal(batch, length, heads, features).transpose(1, 2), angles.cos().float(), angles.sin().float()

    return make


def product(m: int, k: int, n: int, *, row_wise: bool, bias: bool = False, out: torch.dtype = torch.bfloat16) -> Inputs:
    """Activations that are scaled for fp8 and not yet cast, so that the precision check sees what the cast costs."""

    def make() -> tuple[object, ...]:
        # Rows and columns of unlike sizes, or row-wise scales would all be the same.
        x, weights = (normal(rows, k, seed=i) * normal(rows, 1, seed=i + 2).exp() for i, rows in enumerate((m, n)))
        dim = 1 if row_wise else None
        (_, scale_a), (b, scale_b) = (quantised(t, torch.float8_e4m3fn, dim) for t in (x, weights / k**0.5))
        shift = normal(n, seed=4).to(out if out.itemsize == 2 else torch.bfloat16) if bias else None
        return x / scale_a, b.T, scale_a, scale_b.T if row_wise else scale_b, shift, out

    return make
