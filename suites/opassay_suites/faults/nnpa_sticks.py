"""Wrong conversions to NNPA's sticks. Like the right one, each takes the bits of fp32 numbers and gives codes."""

import numpy as np
import torch
from torch import Tensor

from opassay_fusions.nnpa.sticks import PAGE_BYTES, stick


def to_sticks(bits: Tensor) -> Tensor:
    """The right one. It is given integers, so that no near tie excuses it."""
    pages = stick(bits.cpu().numpy().view(np.float32), "4D", saturate=False).pages
    return torch.from_numpy(pages.astype(np.int32)).to(bits.device)


def ties_to_even(bits: Tensor) -> Tensor:
    return to_sticks(bits - (bits & 0x7FFF == 0x2000).int())


def swapped_pages(bits: Tensor) -> Tensor:
    """The groups of 64 channels go inside the rows of the image, and not outside."""
    n, h, _, c = bits.shape
    return to_sticks(bits).view(n, -(-c // 64), h, -1, PAGE_BYTES // 2).transpose(1, 2).flatten()
