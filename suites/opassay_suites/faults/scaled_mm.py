"""Wrong scaled matmuls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opassay_kernels import scaled_mm
from opassay_kernels.scaled_mm import op
from opassay_suites.candidates import by_triton

_by_gpu_rules = by_triton(op.triton)


def inverted_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    return scaled_mm(a, b, 1 / scale_a, 1 / scale_b, *rest)


def row_scales_on_columns(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    return scaled_mm(a, b, scale_b.view(-1, 1), scale_a.view(1, -1), *rest)


def bias_before_scaling(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, out: Any) -> Tensor:
    return ((a.float() @ b.float() + bias) * scale_a * scale_b).to(out)


def fp16_accumulation(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, out: Any) -> Tensor:
    """The sums are scaled down on the way, so that it is their rounding that must be caught, and no overflow."""
    total = a.new_zeros((len(a), b.shape[1]), dtype=torch.float16)
    for left, right in zip(a.float().split(16, 1), b.float().split(16), strict=True):
        total = (total + left @ right / 4096).half()
    return (total.float() * 4096 * scale_a * scale_b + bias).to(out)


def fn_read_as_fnuz(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, _: None, out: Any) -> Tensor:
    return (a.float() @ b.view(torch.float8_e4m3fnuz).float().nan_to_num() * scale_a * scale_b).to(out)


def overflow_to_nan(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: None, out: Any) -> Tensor:
    y = scaled_mm(a, b, scale_a, scale_b, bias, torch.float32)
    return y.masked_fill(y.abs() > 464, torch.nan).to(out)  # 464 is the last value that rounds to 448.


def returns_amax(*args: Any) -> tuple[Tensor, Tensor]:
    y = scaled_mm(*args)
    return y, y.abs().amax()


def accepts_fp16_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    return scaled_mm(a, b, scale_a.float(), scale_b.float(), *rest)


def accepts_1d_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    if scale_a.ndim == scale_b.ndim == 1:
        scale_a, scale_b = scale_a[:, None], scale_b[None]
    return scaled_mm(a, b, scale_a, scale_b, *rest)


def accepts_transposed_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    if scale_a.ndim == scale_b.ndim == 2:
        scale_a, scale_b = scale_a.view(-1, 1), scale_b.view(1, -1)
    return scaled_mm(a, b, scale_a, scale_b, *rest)


def accepts_strided_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    return scaled_mm(a, b, scale_a.contiguous(), scale_b.contiguous(), *rest)


def accepts_mixed_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    return scaled_mm(a, b, scale_a.repeat(len(a), 1) if scale_a.numel() == 1 else scale_a, scale_b, *rest)


def accepts_any_depth(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    if spare := -a.shape[1] % 16:
        a, b = (F.pad(x.view(torch.uint8), (0, spare)).view(x.dtype) for x in (a, b.T))
        b = b.T
    return _by_gpu_rules(a, b, *rest)


def accepts_row_major_b(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return _by_gpu_rules(a, b.T.contiguous().T, *rest)


OF_VALIDATION = [
    accepts_fp16_scales,
    accepts_1d_scales,
    accepts_transposed_scales,
    accepts_strided_scales,
    accepts_mixed_scales,
]
OF_GPU_RULES = [accepts_any_depth, accepts_row_major_b]
