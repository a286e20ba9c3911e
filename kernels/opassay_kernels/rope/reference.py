"""RoPE, written as its formula."""

import torch
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, layout: str = "half", rotary_dim: int | None = None) -> Tensor:
    """Rotate the first `rotary_dim` features of `x` in pairs: (a, b) becomes (a cos - b sin, b cos + a sin).

    "half" pairs feature i with i + rotary_dim / 2, and "interleaved" pairs neighbours. A table has either one
    entry per pair, or one per feature.
    """
    width = rotary_dim or x.shape[-1]
    if layout not in ("half", "interleaved"):
        raise ValueError(f"The layout {layout!r} is not known. Choose 'half' or 'interleaved'.")
    if width % 2 or width > x.shape[-1] or cos.shape[-1] not in (width, width // 2):
        raise ValueError(
            f"Cannot rotate {width} of {x.shape[-1]} features with tables {cos.shape[-1]} wide. "
            "Rotate an even number, with tables of that width or half of it."
        )

    def pairs(t: Tensor) -> tuple[Tensor, Tensor]:
        if t.shape[-1] < width:
            return t, t
        return (t[..., : width // 2], t[..., width // 2 :]) if layout == "half" else (t[..., 0::2], t[..., 1::2])

    (a, b), (cos_a, cos_b), (sin_a, sin_b) = pairs(x[..., :width]), pairs(cos), pairs(sin)
    first, second = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    rotated = torch.stack((first, second), -2 if layout == "half" else -1).flatten(-2)
    return torch.cat((rotated, x[..., width:]), -1)
