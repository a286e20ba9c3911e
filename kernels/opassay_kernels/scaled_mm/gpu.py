"""The scaled matmul in Triton, on the fp8 matrix units."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opassay_kernels.launch import SAME_BITS, on_device_of, size_class

# One depth for every tile shape, so that the order of the sum, and so its bits, do not depend on the tuning.
_DEPTH = tl.constexpr(128)
# Programs that run together share this many tiles of rows, which keeps their operands in the L2 cache.
_GROUP = tl.constexpr(8)


def multiply(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fills `y`. The scales are `[M, 1]` and `[1, N]`, and the bias `[N]`."""
    (m, k), n = a.shape, b.shape[1]

    def grid(meta: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, meta["ROWS"]) * triton.cdiv(n, meta["COLUMNS"]),)

    with on_device_of(a):
        _multiply[grid](
            *(a, b, scale_a, scale_b, bias, y, m, n, k, size_class(m)),
            *(a.stride(0), b.stride(1), scale_a.stride(0), scale_b.stride(1), 0 if bias is None else bias.stride(0)),
            *(k % _DEPTH.value == 0, torch.finfo(y.dtype).max if y.itemsize == 1 else None),
            **SAME_BITS,
        )


def _configs(amd: bool) -> list[Any]:
    """Rows, columns, warps and pipeline stages. An MI300 has 64 KB of shared memory, and an H100 227 KB."""
    shapes = [(128, 128, 8, 4), (128, 128, 8, 3), (64, 128, 4, 4), (64, 128, 4, 3), (64, 64, 4, 5)]
    if amd:
        shapes = [(128, 128, 8, 2), (128, 128, 4, 2), (64, 128, 4, 2), (64, 64, 4, 2), (32, 64, 4, 2)]
    return [triton.Config({"ROWS": r, "COLUMNS": c}, num_warps=w, num_stages=s) for r, c, w, s in shapes]


@triton.autotune(_configs(amd=torch.version.hip is not None), key=["n", "k", "size"])
@triton.jit(do_not_specialize=["m", "size"])
def _multiply(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    size: tl.tensor,
    a_row: tl.tensor,
    b_column: tl.tensor,
    scale_a_step: tl.tensor,
    scale_b_step: tl.tensor,
    bias_step: tl.tensor,
    WHOLE: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, down, across = tl.program_id(0), (m - 1) // ROWS + 1, (n - 1) // COLUMNS + 1
    top, within = program // (_GROUP * across) * _GROUP, program % (_GROUP * across)
    height = tl.minimum(down - top, _GROUP)
    # Offsets are in 64 bits, so that tensors may pass 2**31 elements.
    row = (top + within % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (within // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Rows and columns past the edge read the first one again, which keeps masks out of the loop.
    safe_row, safe_column = tl.where(row < m, row, 0), tl.where(column < n, column, 0)
    depth = tl.arange(0, _DEPTH)
    left = a + safe_row[:, None] * a_row + depth[None, :]
    right = b + safe_column[None, :] * b_column + depth[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, _DEPTH):
        if WHOLE:
            p, q = tl.load(left), tl.load(right)
        else:
            p, q = tl.load(left, depth[None, :] < k - start, 0.0), tl.load(right, depth[:, None] < k - start, 0.0)
        # Hopper's fp8 units keep fewer bits than fp32, so each partial sum is moved to fp32 registers.
        total = tl.dot(p, q, total, max_num_imprecise_acc=_DEPTH)
        left += _DEPTH
        right += _DEPTH
    total *= tl.load(scale_a + safe_row * scale_a_step)[:, None]
    factor = tl.load(scale_b + safe_column * scale_b_step)[None, :].broadcast_to(total.shape)
    if bias is None:
        total *= factor
    else:
        shift = tl.load(bias + safe_column * bias_step).to(tl.float32)
        total = tl.fma(total, factor, shift[None, :].broadcast_to(total.shape))
    if LARGEST is not None:  # tl.clamp would swallow a NaN.
        total = tl.where(total > LARGEST, LARGEST, tl.where(total < -LARGEST, -LARGEST, total))
    inside = (row < m)[:, None] & (column < n)[None, :]
    tl.store(y + row[:, None] * n + column[None, :], total.to(y.dtype.element_ty), inside)
