"""GLU, written as its formula."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0
# Gelu's tanh form is g * sigmoid(GELU_LINEAR * g + GELU_CUBIC * g**3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda g: F.gelu(g, approximate="tanh"),
}


def glu(x: Tensor, activation: str = "silu", gate: str = "first") -> Tensor:
    """Activate one half of the last axis and multiply it by the other. "gpt_oss" interleaves and clamps them."""
    halves = (x[..., 0::2], x[..., 1::2]) if activation == "gpt_oss" else x.tensor_split(2, -1)
    g, up = halves if gate == "first" else halves[::-1]
    if activation != "gpt_oss":
        return _ACTIVATIONS[activation](g) * up
    g, up = g.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (up + 1) * (g * torch.sigmoid(GPT_OSS_ALPHA * g))
