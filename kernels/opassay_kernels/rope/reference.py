"""RoPE, written as its formula."""

import torch
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, layout: str = "half", rotary_dim: int | None = None) -> Tensor:
    """Rotate the first `rotary_dim` features of `x` in pairs: (a, b) becomes (a cos - b sin, b cos + a sin)."""
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    tables = (aligned(table, x) for table in (cos, sin))
    (a, b), (cos_a, cos_b), (sin_a, sin_b) = (pairs(t, layout, width) for t in (x[..., :width], *tables))
    rotated = joined(a * cos_a - b * sin_a, b * cos_b + a * sin_b, layout)
    return torch.cat((rotated.to(x.dtype), x[..., width:]), -1)


def aligned(table: Tensor, x: Tensor) -> Tensor:
    """A table `[B, L, R]` for `x` `[B, H, L, S]` has no axis of heads. Broadcasting would take its batch for one."""
    return table.unsqueeze(1) if table.ndim == 3 and x.ndim == 4 else table


def pairs(t: Tensor, layout: str, width: int) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair. A half-width table serves both."""
    if t.shape[-1] < width:
        return t, t
    return (t[..., : width // 2], t[..., width // 2 :]) if layout == "half" else (t[..., 0::2], t[..., 1::2])


def joined(first: Tensor, second: Tensor, layout: str) -> Tensor:
    return torch.stack((first, second), -2 if layout == "half" else -1).flatten(-2)
