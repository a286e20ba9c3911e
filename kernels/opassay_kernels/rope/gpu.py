"""RoPE in Triton: one pass over the input, in fp32. Each program reads its tables once, for several heads."""

import triton
import triton.language as tl
from torch import Tensor

from opassay_kernels.launch import SAME_BITS, on_device_of, size_class
from opassay_kernels.rope.strides import broadcast_strides

# Pairs, and passed features, that one program takes from a row. Longer rows are shared among programs.
_MOST_PAIRS, _MOST_PASSED = 128, 256
_MOST_HEADS = 4


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, width: int, adjoint: bool) -> Tensor:
    y = x.new_empty(x.shape)
    strides = [list(x.stride()), broadcast_strides(cos), broadcast_strides(sin), list(y.stride())]
    batch, heads, length, features = x.shape
    if strides[1][1] or strides[2][1]:  # The tables change along axis 1, as for [B, L, H, S].
        heads, length = length, heads
        strides = [[s[0], s[2], s[1], s[3]] for s in strides]
    shared = not (strides[1][1] or strides[2][1])
    pairs = min(triton.next_power_of_2(width // 2), _MOST_PAIRS)
    passed = min(triton.next_power_of_2(features - width), _MOST_PASSED) if features > width else 0
    pieces = max(triton.cdiv(width // 2, pairs), triton.cdiv(features - width, max(passed, 1)))
    group = min(triton.next_power_of_2(heads), _MOST_HEADS) if shared else 1
    row_size = group * max(2 * pairs, passed)

    def grid(meta: dict[str, int]) -> tuple[int]:
        return (batch * triton.cdiv(length, meta["TILE"] // row_size) * triton.cdiv(heads, group) * pieces,)

    with on_device_of(x):
        _rotate[grid](
            *(x, cos, sin, y),
            *(*strides[0], *strides[1], *strides[2], *strides[3][:3]),
            *(heads, length, size_class(batch * heads * length), features, width, pieces),
            *(interleaved, cos.shape[-1] == width, adjoint, pairs, passed, group, row_size),
            **SAME_BITS,
        )
    return y


@triton.jit
def _pairs(
    rows: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FULL: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both members of PAIRS pairs from `start`, in fp32. Unless FULL, a row has one entry for the two."""
    if INTERLEAVED and FULL:  # One wide load and a split, since loads of every other element cannot be vectorised.
        column = 2 * start + tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.load(rows + column * step, live & (column < WIDTH), 0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], PAIRS, 2)))
    else:
        column = start + tl.arange(0, PAIRS)[None, None, :]
        first = tl.load(rows + column * step, live & (column < WIDTH // 2), 0.0).to(tl.float32)
        second = first
        if FULL:
            second = tl.load(rows + (column + WIDTH // 2) * step, live & (column < WIDTH // 2), 0.0).to(tl.float32)
    return first, second


# TILE is about the elements of one program.
@triton.autotune(
    [triton.Config({"TILE": tile}, num_warps=warps) for tile, warps in ((8192, 8), (4096, 8), (4096, 4), (2048, 4))],
    key=["size", "FEATURES", "WIDTH", "INTERLEAVED", "FULL", "GROUP"],
)
@triton.jit(do_not_specialize=["heads", "length", "size"])
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    x_batch: tl.tensor,
    x_head: tl.tensor,
    x_row: tl.tensor,
    x_step: tl.tensor,
    cos_batch: tl.tensor,
    cos_head: tl.tensor,
    cos_row: tl.tensor,
    cos_step: tl.tensor,
    sin_batch: tl.tensor,
    sin_head: tl.tensor,
    sin_row: tl.tensor,
    sin_step: tl.tensor,
    y_batch: tl.tensor,
    y_head: tl.tensor,
    y_row: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FULL: tl.constexpr,
    ADJOINT: tl.constexpr,
    PAIRS: tl.constexpr,
    PASSED: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILE // ROW_SIZE
    # Offsets are in 64 bits, so that tensors may pass 2**31 elements. The count of programs never does.
    groups, tiles = ((heads - 1) // GROUP + 1).to(tl.int32), ((length - 1) // ROWS + 1).to(tl.int32)
    piece, program = (tl.program_id(0) % PIECES).to(tl.int64), tl.program_id(0) // PIECES
    first_head, batch = (program % groups).to(tl.int64) * GROUP, (program // groups // tiles).to(tl.int64)
    head = first_head + tl.arange(0, GROUP)[:, None, None]
    row = (program // groups % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    live, start = (head < heads) & (row < length), piece * PAIRS
    source = x + batch * x_batch + head * x_head + row * x_row
    target = y + batch * y_batch + head * y_head + row * y_row
    cos_rows = cos + batch * cos_batch + first_head * cos_head + row * cos_row
    sin_rows = sin + batch * sin_batch + first_head * sin_head + row * sin_row

    a, b = _pairs(source, live, x_step, start, WIDTH, INTERLEAVED, True, PAIRS)
    cos_a, cos_b = _pairs(cos_rows, row < length, cos_step, start, WIDTH, INTERLEAVED, FULL, PAIRS)
    sin_a, sin_b = _pairs(sin_rows, row < length, sin_step, start, WIDTH, INTERLEAVED, FULL, PAIRS)
    if PASSED:
        rest = WIDTH + piece * PASSED + tl.arange(0, PASSED)[None, None, :]
        kept = tl.load(source + rest * x_step, live & (rest < FEATURES))
        tl.store(target + rest, kept, live & (rest < FEATURES))
    if ADJOINT:
        sin_a, sin_b = -sin_b, -sin_a
    first, second = (
        tl.fma(a, cos_a.broadcast_to(a.shape), -b * sin_a),
        tl.fma(b, cos_b.broadcast_to(a.shape), a * sin_b),
    )
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.reshape(tl.join(first, second), (GROUP, ROWS, 2 * PAIRS))
        tl.store(target + column, both, live & (column < WIDTH))
    else:
        column = start + tl.arange(0, PAIRS)[None, None, :]
        tl.store(target + column, first, live & (column < WIDTH // 2))
        tl.store(target + column + WIDTH // 2, second, live & (column < WIDTH // 2))
