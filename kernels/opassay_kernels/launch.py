"""What the Triton launches have in common."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# Which products the compiler fuses could depend on the tile, and so on the autotuner's luck. Only tl.fma fuses.
SAME_BITS = {"enable_fp_fusion": False}


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current GPU, wherever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def size_class(count: int) -> int:
    """A key for the autotuner that changes every factor of 16, so that a new sequence length is not tuned anew."""
    return count.bit_length() // 4
