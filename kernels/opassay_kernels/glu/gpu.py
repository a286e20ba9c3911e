"""GLU in Triton: one pass over the input, in fp32."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opassay_kernels.glu import reference
from opassay_kernels.launch import SAME_BITS, on_device_of, size_class

_ALPHA, _LIMIT = tl.constexpr(reference.GPT_OSS_ALPHA), tl.constexpr(reference.GPT_OSS_LIMIT)
_LINEAR, _CUBIC = tl.constexpr(reference.GELU_LINEAR), tl.constexpr(reference.GELU_CUBIC)
_WIDEST = 1024

# TILE is the outputs of one program. Every thread has one or two 16-byte loads of each half in flight.
_tuned = triton.autotune(
    [triton.Config({"TILE": tile}, num_warps=warps) for tile, warps in ((4096, 8), (2048, 8), (1024, 4))],
    key=["width", "size", "ACTIVATION"],
)


def forward(x: Tensor, activation: str, gate_first: bool) -> Tensor:
    y = x.new_empty((x.shape[0], x.shape[1] // 2))
    _launch(_forward, x, y, x.stride(), activation, gate_first, x.shape[1] // 2)
    return y


def forward_apart(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    y = gate.new_empty(gate.shape)
    _launch(_forward_apart, gate, y, (*gate.stride(), up, *up.stride()), activation, True, gate.shape[1])
    return y


def backward(x: Tensor, grad: Tensor, activation: str, gate_first: bool) -> Tensor:
    y = x.new_empty(x.shape)
    _launch(_backward, x, y, (*x.stride(), grad, *grad.stride()), activation, gate_first, x.shape[1] // 2)
    return y


def _launch(
    kernel: Any, x: Tensor, y: Tensor, more: tuple[Any, ...], activation: str, gate_first: bool, width: int
) -> None:
    rows, columns = x.shape[0], min(triton.next_power_of_2(width), _WIDEST)

    def grid(meta: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, meta["TILE"] // columns) * triton.cdiv(width, columns),)

    with on_device_of(x):
        kernel[grid](x, y, rows, width, size_class(rows), *more, activation, gate_first, columns, **SAME_BITS)


@triton.jit
def _tile(width: tl.tensor, TILE: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and its first column, in 64 bits, so that tensors may pass 2**31 elements."""
    program, across = tl.program_id(0).to(tl.int64), (tl.cast(width, tl.int64) + COLUMNS - 1) // COLUMNS
    row = program // across * (TILE // COLUMNS) + tl.arange(0, TILE // COLUMNS)
    return row[:, None], program % across * COLUMNS


@triton.jit
def _load(
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    step: tl.tensor,
    PAIRED: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gate, and what it multiplies."""
    if PAIRED:  # One wide load and a split, since loads of every other element cannot be vectorised.
        column = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        both = tl.load(rows + column * step, live & (column < 2 * tl.cast(width, tl.int64)), 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (both.shape[0], COLUMNS, 2)))
    else:
        column = start + tl.arange(0, COLUMNS)[None, :]
        a = tl.load(rows + column * step, live & (column < width), 0.0).to(tl.float32)
        b = tl.load(rows + (column + width) * step, live & (column < width), 0.0).to(tl.float32)
    if not FIRST:
        a, b = b, a
    return a, b


@triton.jit
def _clamped(g: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION == "gpt_oss":  # tl.minimum would swallow a NaN.
        g = tl.where(g > _LIMIT, _LIMIT, g)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1.0
    return g, up


@triton.jit
def _share(g: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is g * share(g). Returns the share and its slope."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
        slope = tl.exp(-0.5 * g * g) * 0.3989422804014327
    else:
        if ACTIVATION == "gelu_tanh":  # The square is bounded, since infinity times a slope of 0 would be NaN.
            z, pace = g * (g * g * _CUBIC + _LINEAR), tl.minimum(g * g, 1e4) * (3 * _CUBIC) + _LINEAR
        elif ACTIVATION == "gpt_oss":
            z, pace = g * _ALPHA, _ALPHA
        else:
            z, pace = g, 1.0
        odds = tl.exp(-z)
        share = 1.0 / (1.0 + odds)
        # 1 - share would cancel where the share is near 1.
        slope = share * pace * tl.where(odds < 1.0, odds * share, 1.0 - share)
    return share, slope


@_tuned
@triton.jit(do_not_specialize=["rows", "size"])
def _forward(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    x_row: tl.tensor,
    x_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = _tile(width, TILE, COLUMNS)
    g, up = _load(x + row * x_row, row < rows, start, width, x_step, ACTIVATION == "gpt_oss", FIRST, COLUMNS)
    g, up = _clamped(g, up, ACTIVATION)
    share, _ = _share(g, ACTIVATION)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(y + row * width + column, g * share * up, (row < rows) & (column < width))


@_tuned
@triton.jit(do_not_specialize=["rows", "size"])
def _forward_apart(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    x_row: tl.tensor,
    x_step: tl.tensor,
    other: tl.tensor,
    other_row: tl.tensor,
    other_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = _tile(width, TILE, COLUMNS)
    column = start + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    g = tl.load(x + row * x_row + column * x_step, inside, 0.0).to(tl.float32)
    up = tl.load(other + row * other_row + column * other_step, inside, 0.0).to(tl.float32)
    g, up = _clamped(g, up, ACTIVATION)
    share, _ = _share(g, ACTIVATION)
    tl.store(y + row * width + column, g * share * up, inside)


@_tuned
@triton.jit(do_not_specialize=["rows", "size"])
def _backward(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    x_row: tl.tensor,
    x_step: tl.tensor,
    grad: tl.tensor,
    grad_row: tl.tensor,
    grad_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = _tile(width, TILE, COLUMNS)
    column = start + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    raw_g, raw_up = _load(x + row * x_row, row < rows, start, width, x_step, ACTIVATION == "gpt_oss", FIRST, COLUMNS)
    incoming = tl.load(grad + row * grad_row + column * grad_step, inside, 0.0).to(tl.float32)
    g, up = _clamped(raw_g, raw_up, ACTIVATION)
    share, slope = _share(g, ACTIVATION)
    a, b = incoming * up * (share + g * slope), incoming * (g * share)
    if ACTIVATION == "gpt_oss":
        a, b = tl.where(raw_g <= _LIMIT, a, 0.0), tl.where(tl.abs(raw_up) <= _LIMIT, b, 0.0)
    if not FIRST:
        a, b = b, a
    target = y + row * width * 2
    if ACTIVATION == "gpt_oss":
        wide = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        both = tl.reshape(tl.join(a, b), (TILE // COLUMNS, 2 * COLUMNS))
        tl.store(target + wide, both, (row < rows) & (wide < 2 * tl.cast(width, tl.int64)))
    else:
        tl.store(target + column, a, inside)
        tl.store(target + column + width, b, inside)
