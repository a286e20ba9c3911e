"""The scaled matmul, written as its formula."""

import torch
from torch import Tensor


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`scale_a[m] * scale_b[n] * sum(a[m, k] * b[k, n]) + bias[n]`, accumulated in fp32."""
    y = (a.float() @ b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return saturated(y if bias is None else y + bias.float().reshape(1, -1), out_dtype).to(out_dtype)


def saturated(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to fp8 disagree on overflow (the maximum, infinity or NaN), so it is never left to them."""
    largest = torch.finfo(dtype).max
    return y.clamp(-largest, largest) if dtype.itemsize == 1 else y


def quantised(x: Tensor, dtype: torch.dtype, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """`x` in an fp8 format, and the scale that restores it: one in all, or one for each slice along `dim`."""
    largest = x.abs().amax() if dim is None else x.abs().amax(dim, keepdim=True)
    scale = torch.where(largest > 0, largest.float() / torch.finfo(dtype).max, 1.0)
    return saturated(x / scale, dtype).to(dtype), scale
