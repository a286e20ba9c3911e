"""The layout of a tensor on the device. A stick is 64 elements of two bytes, and a page is 32 sticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from opassay_fusions.nnpa.dlfloat16 import decode, encode

STICK, STICKS_PER_PAGE, PAGE_BYTES = 64, 32, 4096
S = TypeVar("S")

# For each of the device's four axes, the axis of the ONNX tensor that it holds. The others have size 1.
LAYOUTS: dict[str, tuple[int | None, ...]] = {
    "1D": (None, None, None, 0),
    "2D": (None, None, 0, 1),
    "2DS": (0, None, None, 1),
    "3D": (None, 0, 1, 2),
    "3DS": (0, None, 1, 2),
    "4D": (0, 1, 2, 3),
    "NHWC": (0, 2, 3, 1),  # from NCHW
    "HWCK": (2, 3, 1, 0),  # from a convolution's weights
}


@dataclass(frozen=True)
class Stuck:
    pages: np.ndarray
    """DLFloat16 codes, as uint16, in the order of their addresses."""
    shape: tuple[int, ...]
    layout: str


def _axes(layout: str) -> list[int]:
    return [axis for axis in LAYOUTS[layout] if axis is not None]


def rank_of(layout: str) -> int:
    return len(_axes(layout))


def descriptor(shape: Sequence[S], layout: str) -> list[S | int]:
    """The four sizes that the device sees."""
    return [1 if axis is None else shape[axis] for axis in LAYOUTS[layout]]


def _tiles(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    n, h, w, c = descriptor(shape, layout)
    return n, h, -(-w // STICKS_PER_PAGE), STICKS_PER_PAGE, -(-c // STICK), STICK


def _order(layout: str) -> tuple[int, ...]:
    """Of the axes of `_tiles` in memory. A kernel has its groups of 64 outermost, and any other tensor its batch."""
    return (4, 0, 1, 2, 3, 5) if layout == "HWCK" else (0, 4, 1, 2, 3, 5)


def bytes_of(shape: Sequence[int], layout: str) -> int:
    return 2 * math.prod(_tiles(shape, layout))


def stick(x: np.ndarray, layout: str, saturate: bool = True) -> Stuck:
    (n, h, w, c), tiles = descriptor(x.shape, layout), _tiles(x.shape, layout)
    padded = np.zeros((n, h, tiles[2] * STICKS_PER_PAGE, tiles[4] * STICK), np.uint16)
    padded[..., :w, :c] = encode(x, saturate).transpose(_axes(layout)).reshape(n, h, w, c)
    return Stuck(padded.reshape(tiles).transpose(_order(layout)).ravel(), x.shape, layout)


def unstick(z: Stuck) -> np.ndarray:
    (n, h, w, c), tiles = descriptor(z.shape, z.layout), _tiles(z.shape, z.layout)
    order, axes = _order(z.layout), _axes(z.layout)
    tiled = z.pages.reshape([tiles[axis] for axis in order]).transpose(np.argsort(order))
    codes = tiled.reshape(n, h, tiles[2] * STICKS_PER_PAGE, tiles[4] * STICK)[..., :w, :c]
    return decode(np.ascontiguousarray(codes.reshape([z.shape[axis] for axis in axes]).transpose(np.argsort(axes))))
