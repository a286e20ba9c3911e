"""RoPE on the CPU: one pass over the input, in fp32."""

from functools import cache

import torch
from torch import Tensor

from opassay_kernels.rope.strides import broadcast_strides
from opassay_kernels.simd.program import Kernel, Program, loadable, output_like, streams
from opassay_kernels.simd.values import Floats, Index, Memory

# Every head takes a tile of this many positions in turn, so that their tables stay in the core's own cache.
_TILE = 256


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, width: int, adjoint: bool) -> Tensor:
    dtype, (batch, heads, length, features) = x.dtype, x.shape
    x, cos, sin = loadable(x), loadable(cos), loadable(sin)
    y = output_like(x, x.shape)
    form = interleaved, cos.shape[-1] == width, width < features, adjoint, streams(y, features, width // 2)
    kernel = _compiled((x.dtype, cos.dtype, sin.dtype), *form)
    tiles = -(-length // _TILE)
    kernel(
        batch * tiles * heads,
        min(length, _TILE) * features,
        *(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), y.data_ptr()),
        *(*x.stride()[:3], *broadcast_strides(cos)[:3], *broadcast_strides(sin)[:3], *y.stride()[:3]),
        *(heads, length, tiles, features, width),
    )
    return y if y.dtype is dtype else y.to(dtype)


@cache
def _compiled(dtypes: tuple[torch.dtype, ...], *form: bool) -> Kernel:
    return program(dtypes, *form).compile()


def program(
    dtypes: tuple[torch.dtype, ...], interleaved: bool, full: bool, partial: bool, adjoint: bool, streamed: bool
) -> Program:
    """With `full`, the tables have an entry for each member of a pair."""
    p = Program(streamed)
    tensors = p.tensors(*dtypes, dtypes[0])
    strides = [p.numbers(3) for _ in tensors]
    heads, length, tiles, features, width = p.numbers(5)
    half = width // 2
    with p.loop(p.begin, p.end) as item:
        batch, start, head = item // heads // tiles, item // heads % tiles * _TILE, item % heads
        planes = [t + batch * s[0] + head * s[1] for t, s in zip(tensors, strides, strict=True)]
        with p.loop(start, (start + _TILE).at_most(length)) as position:
            x, cos, sin, y = (plane + position * s[2] for plane, s in zip(planes, strides, strict=True))
            if interleaved:
                for i, lanes in p.vectors(half):
                    cosines, sines = (_per_feature(table, i, lanes, full) for table in (cos, sin))
                    (y + i * 2).store(_rotate_neighbours((x + i * 2).load(2 * lanes), cosines, sines, adjoint))
            else:
                for i, lanes in p.vectors(half):
                    a, b = _halves(x + i, half, lanes)
                    (cos_a, cos_b), (sin_a, sin_b) = (_halves(t + i, half if full else None, lanes) for t in (cos, sin))
                    (y + i).store(a.fma(cos_a, b * sin_b if adjoint else -(b * sin_a)))
                    (y + i + half).store(b.fma(cos_b, -(a * sin_a) if adjoint else a * sin_b))
            if partial:
                for i, lanes in p.vectors(features - width, (32, 8, 1)):
                    (y + width + i).copy(x + width + i, lanes)
    return p


def _halves(row: Memory, offset: Index | None, lanes: int) -> tuple[Floats, Floats]:
    first = row.load(lanes)
    return first, first if offset is None else (row + offset).load(lanes)


def _per_feature(table: Memory, pair: Index, lanes: int, full: bool) -> Floats:
    if full:
        return (table + pair * 2).load(2 * lanes)
    return (table + pair).load(lanes).pick(j // 2 for j in range(2 * lanes))


def _rotate_neighbours(x: Floats, cos: Floats, sin: Floats, adjoint: bool) -> Floats:
    """The pairs stay where they are, which takes far fewer shuffles than parting them."""
    swap = [j ^ 1 for j in range(x.lanes)]
    signed = sin.times([-1.0, 1.0] * (x.lanes // 2))
    return x.fma(cos, (x * signed).pick(swap) if adjoint else x.pick(swap) * signed)
