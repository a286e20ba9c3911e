"""The scaled matmul on the CPU. Every fp8 value is exact in fp32, so the BLAS does the work."""

from functools import cache

import torch
from torch import Tensor

from opassay_kernels.scaled_mm.reference import saturated

# Operands are widened in panels of about this many elements, so that no fp32 copy of a whole one is made.
_PANEL = 1 << 24
_DEPTH = 4096


def multiply(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fills `y`. The scales are `[M, 1]` and `[1, N]`, and the bias `[N]`."""
    (m, k), n = a.shape, b.shape[1]
    width = _PANEL // max(1, min(k, _DEPTH))
    height = _PANEL // max(1, min(k, _DEPTH), min(n, width))
    for columns in _slices(n, width):
        for rows in _slices(m, height):
            total = torch.zeros(y[rows, columns].shape, dtype=torch.float32, device=y.device)
            for depth in _slices(k, _DEPTH):
                total.addmm_(_widened(a[rows, depth]), _widened(b[depth, columns]))  # In place, so no autocast.
            total.mul_(scale_a[rows]).mul_(scale_b[:, columns])
            y[rows, columns] = saturated(total if bias is None else total.add_(bias[columns]), y.dtype)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _widened(x: Tensor) -> Tensor:
    """By a table of the 256 values, which is several times faster than torch's cast."""
    if x.stride(0) < x.stride(1):
        return _widened(x.T).T
    return _values(x.dtype).index_select(0, x.view(torch.uint8).int().flatten()).view(x.shape)


@cache
def _values(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
