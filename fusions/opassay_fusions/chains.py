"""The simplest form of a chain of reshapes, transposes and broadcasts.

Each axis of the result is a list of pieces, and the pieces have an order in the input. A broadcast stretches a piece
of length 1 and leaves it its place in that order, so that later splits and transposes of it are still followed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

Dims = tuple[int, ...]


class Step(NamedTuple):
    """Reshape and Expand have the new shape, Transpose its permutation, and Squeeze and Unsqueeze their axes."""

    op: str
    numbers: Dims


def shape_after(shape: Dims, step: Step) -> Dims:
    op, numbers = step
    if op == "Transpose":
        return tuple(shape[axis] for axis in numbers)
    if op == "Squeeze":
        return tuple(size for axis, size in enumerate(shape) if axis not in numbers)
    if op == "Unsqueeze":
        sizes = iter(shape)
        return tuple(1 if axis in numbers else next(sizes) for axis in range(len(shape) + len(numbers)))
    return numbers


def simplified(shape: Dims, steps: Sequence[Step]) -> list[Step] | None:
    """None if a reshape cuts across pieces whose lengths it does not divide.

    The result is read back until it repeats, so simplifying it again changes nothing.
    """
    seen: list[list[Step]] = []
    current = _once(shape, steps)
    while current is not None and current not in seen:
        seen.append(current)
        current = following if (following := _once(shape, current)) is not None else current
    return None if current is None else min(seen[seen.index(current) :], key=lambda chain: (len(chain), chain))


@dataclass(eq=False)
class _Piece:
    length: int
    axis: int | None
    """Of the input; None for a new axis."""
    stretched: bool = False

    @property
    def held(self) -> int:
        """Its length before the broadcast."""
        return 1 if self.stretched else self.length


class _Layout:
    def __init__(self, shape: Dims) -> None:
        self.order = [_Piece(size, axis) for axis, size in enumerate(shape)]
        """The pieces that have an origin, as they lie in the input."""
        self.axes = [[piece] for piece in self.order]

    def transpose(self, permutation: Dims) -> None:
        self.axes = [self.axes[axis] for axis in permutation]

    def broadcast(self, shape: Dims) -> None:
        self.axes = [[_Piece(1, None)] for _ in range(len(shape) - len(self.axes))] + self.axes
        for pieces, size in zip(self.axes, shape, strict=True):
            if pieces[0].length == 1 != size:
                pieces[0].length, pieces[0].stretched = size, True

    def reshape(self, shape: Dims) -> bool:
        waiting = [piece for pieces in self.axes for piece in pieces][::-1]
        self.axes = []
        for size in shape:
            last = self.axes[-1][-1] if self.axes else None
            if size == 1 and waiting and waiting[-1].length == 1:
                self.axes.append([waiting.pop()])
            elif size == 1:
                self.axes.append([self._split(last, 1) if last and last.length == 1 else _Piece(1, None)])
            elif pieces := self._take(size, waiting):
                self.axes.append(pieces)
            else:
                return False
        return True

    def _take(self, size: int, waiting: list[_Piece]) -> list[_Piece] | None:
        pieces = []
        while size > 1:
            piece = waiting.pop()
            if piece.length > size and not piece.length % size:
                waiting.append(self._split(piece, size))
            if size % piece.length:
                return None
            pieces += [piece] if piece.length > 1 else []
            size //= piece.length
        return pieces

    def _split(self, piece: _Piece, length: int) -> _Piece:
        """Leaves `piece` that long, and returns the rest."""
        rest = _Piece(piece.length // length, piece.axis, piece.stretched)
        piece.length = length
        if piece.axis is not None:
            self.order.insert(self.order.index(piece) + 1, rest)
        return rest

    def merge_neighbours(self) -> None:
        """Those that follow each other within one axis of the input too, or are both stretched."""
        real = [piece for piece in self.order if piece.held > 1]
        follows = {a: b for a, b in pairwise(real) if a.axis == b.axis}
        for pieces in self.axes:
            for a, b in reversed(list(pairwise(pieces))):
                if follows.get(a) is b or (a.stretched and b.stretched):
                    a.length *= b.length
                    pieces.remove(b)


def _once(shape: Dims, steps: Sequence[Step]) -> list[Step] | None:
    layout, current = _Layout(shape), shape
    for step in steps:
        current = shape_after(current, step)
        if step.op == "Transpose":
            layout.transpose(step.numbers)
        elif step.op == "Expand":
            layout.broadcast(current)
        elif not layout.reshape(current):
            return None
    layout.merge_neighbours()
    # Pieces of length 1 hold nothing, so they are kept only where that saves a step.
    return min((_steps(layout, shape, current, units) for units in (True, False)), key=len)


def _steps(layout: _Layout, shape: Dims, result: Dims, units: bool) -> list[Step]:
    """Split, transpose, broadcast within axes, merge, and broadcast whole axes, each only if it does something."""
    pieces = [piece for axis in layout.axes for piece in axis if units or piece.length > 1]
    before = [piece for piece in layout.order if piece in pieces]
    for i, piece in enumerate(pieces):  # A new axis comes from wherever needs no transposing.
        if piece.axis is None:
            before.insert(before.index(pieces[i - 1]) + 1 if i else 0, piece)
    steps = _Chain(shape)
    if [piece for piece in before if piece.length > 1] != [piece for piece in pieces if piece.length > 1]:
        steps.reshape(tuple(piece.held for piece in before))
        steps.add(Step("Transpose", tuple(map(before.index, pieces))))
    mixed = {piece for axis in layout.axes if len(axis) > 1 for piece in axis}
    if any(piece.stretched for piece in mixed):
        steps.broadcast(
            tuple(piece.held for piece in pieces),
            tuple(piece.length if piece in mixed else piece.held for piece in pieces),
        )
    merged = tuple(math.prod(piece.length for piece in axis) if len(axis) > 1 else axis[0].held for axis in layout.axes)
    steps.broadcast(merged, result)
    return steps.steps


class _Chain:
    def __init__(self, shape: Dims) -> None:
        self.shape = shape
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.shape = shape_after(self.shape, step)

    def reshape(self, shape: Dims) -> None:
        if added := _added_units(self.shape, shape):
            self.add(Step("Unsqueeze", added))
        elif removed := _added_units(shape, self.shape):
            self.add(Step("Squeeze", removed))
        elif shape != self.shape:
            self.add(Step("Reshape", shape))

    def broadcast(self, start: Dims, end: Dims) -> None:
        """A broadcast adds leading axes by itself."""
        if start == end or start != (1,) * (len(start) - len(self.shape)) + self.shape:
            self.reshape(start)
        if start != end:
            self.add(Step("Expand", end))


def _added_units(short: Dims, long: Dims) -> Dims:
    """The axes of size 1 that make one shape of the other; none if more than that differs."""
    waiting, added = list(short), []
    for axis, size in enumerate(long):
        if waiting and waiting[0] == size:
            del waiting[0]
        elif size == 1:
            added.append(axis)
        else:
            return ()
    return () if waiting else tuple(added)
