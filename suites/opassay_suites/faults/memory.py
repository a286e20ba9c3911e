"""SwiGLU in Triton, with the slips that tiled kernels are prone to."""

from functools import cache
from typing import Any

from torch import Tensor

from opassay_suites.candidates import need_triton

_BLOCK = 128


@cache
def _kernel() -> Any:
    need_triton()
    from opassay_suites.faults._triton import swiglu

    return swiglu


def _launch(x: Tensor, whole_blocks: bool = False, mask_store: bool = True) -> Tensor:
    x, width = x.contiguous(), x.shape[-1] // 2
    y = x.new_empty((*x.shape[:-1], width))
    blocks = y.numel() // _BLOCK if whole_blocks else -(-y.numel() // _BLOCK)
    _kernel()[(blocks,)](x, y, y.numel(), width, mask_store, _BLOCK)
    return y


def tail_not_launched(x: Tensor) -> Tensor:
    return _launch(x, whole_blocks=True)


def store_without_mask(x: Tensor) -> Tensor:
    return _launch(x, mask_store=False)


OF_SILU = [tail_not_launched, store_without_mask]
