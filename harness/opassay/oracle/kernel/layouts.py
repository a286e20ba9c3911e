"""Regimes that keep the values and change the strides or the sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opassay.oracle.kernel.regimes import WORKING_SIZE, Argument, Regime, Tensors

Axes = Callable[[Argument, int], bool]
"""Chooses among the axes that have the size to be changed."""


def stride_regimes(arguments: Sequence[Argument]) -> Iterator[Regime]:
    for a in arguments:
        x = a.tensor
        if a.domain == "fixed" or x.numel() < 2:
            continue
        layouts: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {}
        if x.ndim > 1:
            layouts["transposed"] = ("stored with its last two axes swapped", partial(_swapped, -1, -2))
            layouts["padded"] = ("sliced out of wider rows", _padded)
        if x.ndim > 2:
            layouts["permuted"] = ("stored with the axes before the last swapped", partial(_swapped, -2, -3))
        layouts["stepped"] = ("stored in every other element", _stepped)
        if not x.is_contiguous():
            layouts["contiguous"] = ("made contiguous", Tensor.contiguous)
        for name, (means, layout) in layouts.items():
            make = partial(_with_layout, arguments, a, layout)
            yield Regime(f"{a.name}:{name}", "strides", f"{a.name} {means}", [make])


def _with_layout(arguments: Sequence[Argument], chosen: Argument, layout: Callable[[Tensor], Tensor]) -> Tensors:
    return [layout(a.tensor) if a is chosen else a.tensor for a in arguments]


def _swapped(i: int, j: int, x: Tensor) -> Tensor:
    return x.transpose(i, j).contiguous().transpose(i, j)


def _padded(x: Tensor) -> Tensor:
    # A margin of 16 elements keeps the alignment that vector loads may rely on.
    return x.new_ones((*x.shape[:-1], x.shape[-1] + 32))[..., 16:-16].copy_(x)


def _stepped(x: Tensor) -> Tensor:
    return x.new_ones((*x.shape[:-1], 2 * x.shape[-1]))[..., ::2].copy_(x)


def shape_regimes(arguments: Sequence[Argument]) -> Iterator[Regime]:
    """Axes of equal size are taken to belong together. If the reference objects, narrower choices are tried."""
    shaped = [a for a in arguments if a.tensor.ndim and a.tensor.numel()]
    if not shaped:
        return
    rows = shaped[0].tensor.shape[0]
    for size in dict.fromkeys(size for a in shaped for size in a.tensor.shape if size > 1):
        # Two fewer suits an axis that is split in halves or pairs.
        attempts = [make for less in (1, 2) if size > less for make in _resizings(arguments, size, size - less)]
        means = f"the axes of size {size} made slightly shorter"
        yield Regime(f"shorter:{size}", "shape", means, attempts, must_accept=size == rows)
    if rows > 2:
        yield Regime("single-row", "shape", "a single row", _resizings(arguments, rows, 1))
    # Repeating rows could break a promise about a fixed or integer argument, such as sorted or unique values.
    owners = [a for a in shaped if a.tensor.shape[0] == rows]
    if all(a.free for a in owners) and max(a.tensor.numel() for a in owners) * 5 <= WORKING_SIZE:
        longer = 4 * rows + 3
        yield Regime("more-rows", "shape", f"{longer} rows", _resizings(arguments, rows, longer), must_accept=False)


def working_sets(arguments: Sequence[Argument]) -> Iterator[list[Argument]]:
    """Smaller versions of large arguments, best first. The width stays, since kernels specialise on it."""
    largest = max((a.tensor for a in arguments), key=Tensor.numel, default=None)
    if largest is None or largest.numel() <= WORKING_SIZE:
        return
    first = next(a.tensor for a in arguments if a.tensor.ndim)
    size = max(first.shape[:-1] or first.shape)
    # Whole blocks of 16 rows, which every tiled kernel takes.
    shorter = max(16, size * WORKING_SIZE // first.numel() // 16 * 16) if first.numel() else size
    if shorter < size:
        for make in reversed(_resizings(arguments, size, shorter)):
            try:
                tensors = make()
            except ValueError:
                continue
            yield [replace(a, tensor=x) for a, x in zip(arguments, tensors, strict=True)]


def _resizings(arguments: Sequence[Argument], size: int, new: int) -> list[Callable[[], Tensors]]:
    first = next(a for a in arguments if a.tensor.ndim)
    choices: list[Axes] = [
        lambda a, axis: True,
        lambda a, axis: axis < a.tensor.ndim - 1 or a.tensor.ndim == 1,
        lambda a, axis: axis == 0,
        lambda a, axis: axis == 0 and a is first,
    ]
    return [partial(_resized, arguments, size, new, axes) for axes in choices]


def _resized(arguments: Sequence[Argument], size: int, new: int, axes: Axes) -> Tensors:
    """Raises ValueError if the change would be empty, or could break what `fixed` promises."""
    rows = next(a.tensor.shape[0] for a in arguments if a.tensor.ndim)
    tensors = []
    for a in arguments:
        x, shape = a.tensor, a.tensor.shape
        for axis in (axis for axis in range(x.ndim) if shape[axis] == size and axes(a, axis)):
            # The rows of a table stand alone. Its columns may not: RoPE repeats them, and probabilities sum to 1.
            is_width = axis == x.ndim - 1 and shape.count(size) == 1 and not (x.ndim == 1 and size == rows)
            if (a.domain == "fixed" and is_width) or (new > size and not a.free):
                raise ValueError("this argument keeps its size")
            x = _take(x, axis, new)
        tensors.append(x)
    if all(x is a.tensor for x, a in zip(tensors, arguments, strict=True)):
        raise ValueError("nothing changes")
    return tensors


def _take(x: Tensor, axis: int, new: int) -> Tensor:
    """`new` entries along an axis, packed densely in the order of the original's strides."""
    size = x.shape[axis]
    if new > size:
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        tiled = torch.cat([x] * -(-new // size), axis).narrow(axis, 0, new)
        return torch.empty_permuted(tiled.shape, order, dtype=x.dtype, device=x.device).copy_(tiled)
    return x.narrow(axis, 0, new).clone()
