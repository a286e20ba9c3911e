"""Wrong RoPEs. Like the right ones, they compute in fp32 and round once, so only the fault sets them apart."""

import torch
from torch import Tensor

from opassay_kernels import rope

FLUX_AXES = (16, 56, 56)


def neighbours_paired(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin, "interleaved")


def halves_paired(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin, "half")


def flipped_sine(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, -sin)


def swapped_tables(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, sin, cos)


def first_batch_table(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos[:1], sin[:1])


def swapped_split_outputs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x.roll(x.shape[-1] // 2, -1), cos, sin)


def half_table_at_offset(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What lies R/2 further on in a half table is the next position's row."""
    cos, sin = (torch.cat((table, table.roll(-1, -2)), -1) for table in (cos, sin))
    return rope(x, cos, sin)


def folded_table(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos.chunk(2, -1)[0], sin.chunk(2, -1)[0])


def reordered_axes(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def reordered(table: Tensor) -> Tensor:
        time, height, width = table.split(list(FLUX_AXES), -1)
        return torch.cat((time, width, height), -1)

    return rope(x, reordered(cos), reordered(sin), "interleaved")


def rotated_pass_through(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The loop runs over every pair of the head, and wraps round the table."""
    pairs = torch.arange(x.shape[-1] // 2, device=x.device) % cos.shape[-1]
    return rope(x, cos[..., pairs], sin[..., pairs], "interleaved", rotary_dim=2 * len(pairs))


def fp16_angles(x: Tensor, positions: Tensor, rates: Tensor) -> Tensor:
    """Cos and Sin do run in fp32."""
    angles = (positions[:, None] * rates).half().float()
    return rope(x, angles.cos(), angles.sin())
