"""GLU, written as its formula."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda g: F.gelu(g, approximate="tanh"),
}


def glu(x: Tensor, activation: str = "silu", gate: str = "first") -> Tensor:
    """Activate one half of the last axis and multiply it by the other. "gpt_oss" interleaves and clamps them."""
    if activation not in (*_ACTIVATIONS, "gpt_oss") or gate not in ("first", "second"):
        raise ValueError(
            f"activation={activation!r}, gate={gate!r} is not known. "
            f"Choose from {', '.join(_ACTIVATIONS)} or gpt_oss, and first or second."
        )
    if x.shape[-1] % 2:
        raise ValueError(f"The last axis has {x.shape[-1]} elements, which cannot be halved. Make it even.")
    halves = (x[..., 0::2], x[..., 1::2]) if activation == "gpt_oss" else x.tensor_split(2, -1)
    g, up = halves if gate == "first" else halves[::-1]
    if activation != "gpt_oss":
        return _ACTIVATIONS[activation](g) * up
    g, up = g.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (up + 1) * (g * torch.sigmoid(GPT_OSS_ALPHA * g))
