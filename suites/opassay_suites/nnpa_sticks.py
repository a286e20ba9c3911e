"""The simulator's conversion to sticks of DLFloat16, against the formulas for a code and for its address."""

import torch
from torch import Tensor

import opassay as oa
from opassay_suites.faults.nnpa_sticks import swapped_pages, ties_to_even, to_sticks


def patterns() -> tuple[Tensor]:
    """From underflow to overflow, with one number in four a tie. One past a page, and one past a stick."""
    shape = (2, 2, 33, 65)
    x = torch.randn(shape) * 2.0 ** torch.randint(-35, 36, shape)
    return (x.view(torch.int32) & ~0xFFF,)


@oa.case(to_sticks, inputs=patterns, domains={0: "fixed"}, gradients=False, faults=[ties_to_even, swapped_pages])
def nnpa_sticks(bits: Tensor) -> Tensor:
    bits = bits.long()
    exponent, fraction = (bits >> 23 & 0xFF) - 127 + 31, bits & 0x7F_FFFF
    codes = (exponent * 512 + fraction // 2**14 + (fraction % 2**14 >= 2**13)).clamp(0, 0x7FFF) + 0x8000 * (bits < 0)
    batch, height, width, channels = bits.shape
    n, h, w, c = torch.meshgrid(*(torch.arange(size, device=bits.device) for size in bits.shape), indexing="ij")
    groups, rows = -(-channels // 64), -(-width // 32)
    page = ((n * groups + c // 64) * height + h) * rows + w // 32
    byte = 4096 * page + 128 * (w % 32) + 2 * (c % 64)
    return codes.new_zeros(batch * groups * height * rows * 2048).index_put((byte // 2,), codes).int()
