"""Broadcasting as both RoPE kernels do it."""

from torch import Tensor


def broadcast_strides(table: Tensor) -> list[int]:
    """Four strides, with 0 for each axis that the table lacks or has once."""
    strides = [stride if size > 1 else 0 for size, stride in zip(table.shape, table.stride(), strict=True)]
    return [0] * (4 - table.ndim) + strides
