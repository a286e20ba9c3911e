"""Follows each feature of a tensor back through slices, concatenations and reshapes.

A tensor is taken as leading axes, which may have any size and are left alone, and a *tail* of static axes. An array
of the tail's shape then says where every element of the tail comes from.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.facts import FLOATS, constant, fact
from opassay_fusions.analysis.sizes import padded
from opassay_fusions.analysis.structure import inputs_of, maker, part_of

Follow = Callable[[ir.Value, int], np.ndarray]
"""From a value and the rank of its tail, to an array whose first axes are that tail."""

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
MOVES = (
    *RESHAPES,
    "Cast",
    "CastLike",
    "Concat",
    "Gather",
    "Identity",
    "Neg",
    "SequenceAt",
    "Slice",
    "Split",
    "Transpose",
)
# Nothing that spells a rotation is longer, and the bound keeps a pass linear in the size of the graph.
DEPTH = 24
_WIDEST = 1 << 16
ONE = 1
"""The number of the factor 1. 0 stands for nothing, and a negative number for a negated element."""


def tail_of(value: ir.Value, rank: int) -> tuple[int, ...] | None:
    shape = fact(value).shape
    tail = () if shape is None else padded(shape, rank)[-rank:] if rank else ()
    static = tuple(size for size in tail if isinstance(size, int))
    return static if shape is not None and static == tail and 0 < math.prod(static) <= _WIDEST else None


def rearranged(value: ir.Value, rank: int, follow: Follow) -> np.ndarray | None:
    """If the node that makes `value` only moves elements within the tail, it is applied to its inputs' arrays."""
    node, shape, tail = value.producer(), fact(value).shape, tail_of(value, rank)
    if node is None or node.domain or shape is None or tail is None or rank > len(shape):
        return None
    lead, sources = len(shape) - rank, inputs_of(node)
    if part := part_of(value):
        sources = [part.whole]
    before = fact(sources[0]).shape if sources else None
    if before is None or (before[:lead] != shape[:lead] and node.op_type != "Concat"):
        return None
    inner = len(before) - lead
    if tail_of(sources[0], inner) is None:
        return None
    axis = node.attributes.get_int("axis", 0) % max(len(before), 1) - lead
    if part and part.axis is not None and part.axis >= lead and part.taken is not None:
        return follow(sources[0], inner).take(part.taken, part.axis - lead)
    if node.op_type in RESHAPES:
        return (array := follow(sources[0], inner)).reshape(tail + array.shape[inner:])
    if node.op_type == "Concat" and axis >= 0 and all(tail_of(x, rank) for x in sources):
        return np.concatenate([follow(x, rank) for x in sources], axis)
    if node.op_type == "Gather" and axis >= 0 and (indices := constant(sources[1])) is not None:
        return follow(sources[0], inner).take(indices, axis, mode="wrap")
    if node.op_type in ("Expand", "Tile") and inner == rank:
        array = follow(sources[0], rank)
        return np.tile(
            array, [new // old for new, old in zip(tail, array.shape, strict=False)] + [1] * (array.ndim - rank)
        )
    order = node.attributes.get_ints("perm") if node.op_type == "Transpose" else None
    if order and list(order[:lead]) == list(range(lead)):
        array = follow(sources[0], rank)
        return array.transpose([axis - lead for axis in order[lead:]] + list(range(rank, array.ndim)))
    return None


@dataclass(frozen=True)
class Source:
    """A value that is followed no further. Its tail's elements are numbered from `first`."""

    value: ir.Value
    rank: int
    first: int
    count: int


class Sums:
    """Reads each element as p*q + r*s, given as the numbers [p, q, r, s] of elements of sources."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.plain: dict[ir.Value, np.ndarray] = {}
        """The values met whose last axis is just elements of sources."""
        self.arithmetic: list[ir.Value] = []
        self._known: dict[tuple[ir.Value, int, int], np.ndarray] = {}
        self._numbered: dict[tuple[ir.Value, int], np.ndarray] = {}

    def source_of(self, number: int) -> Source | None:
        return next((s for s in self.sources if 0 <= abs(number) - s.first < s.count), None)

    def read(self, value: ir.Value, rank: int = 1, level: int = 2, depth: int = DEPTH) -> np.ndarray:
        """At `level` 2 a sum of two products is looked into, at 1 a product, and at 0 neither."""
        key = value, rank, level
        if key not in self._known:
            found = self._through(value, rank, level, depth - 1) if depth else None
            self._known[key] = array = self._source(value, rank) if found is None else found
            if rank == 1 and (array[:, 1] == ONE).all():
                self.plain.setdefault(value, array[:, 0])
        return self._known[key]

    def _source(self, value: ir.Value, rank: int) -> np.ndarray:
        if (value, rank) not in self._numbered:
            tail = tail_of(value, rank) or ()
            first = self.sources[-1].first + self.sources[-1].count if self.sources else ONE + 1
            self.sources.append(Source(value, rank, first, math.prod(tail)))
            array = self._numbered[value, rank] = np.zeros((*tail, 4), np.int64)
            array[..., 0], array[..., 1] = first + np.arange(math.prod(tail)).reshape(tail), ONE
        return self._numbered[value, rank]

    def _through(self, value: ir.Value, rank: int, level: int, depth: int) -> np.ndarray | None:
        node = maker(value, "Add", "Sub", "Mul", "Neg", "Cast", "CastLike", "Identity")
        if node is None:
            return rearranged(value, rank, lambda x, inner: self.read(x, inner, level, depth))
        inputs, tail = inputs_of(node), tail_of(value, rank) or ()
        if any(tail_of(x, rank) is None for x in inputs[: 1 if node.op_type == "CastLike" else None]):
            return None

        def read(x: ir.Value, at: int) -> np.ndarray:
            return np.broadcast_to(self.read(x, rank, at, depth), (*tail, 4))

        if node.op_type in ("Cast", "CastLike", "Identity"):
            # Rounding an operand is part of the function that is to be fused. Rounding a product is mere noise.
            dtypes = fact(inputs[0]).dtype, fact(value).dtype
            widens = dtypes[0] is dtypes[1] or (
                all(t in FLOATS for t in dtypes) and _width(dtypes[0]) < _width(dtypes[1])
            )
            return read(inputs[0], level) if widens or (level == 1 and dtypes[0] in FLOATS) else None
        if node.op_type == "Neg":
            return read(inputs[0], level) * [-1, 1, -1, 1]
        if node.op_type == "Mul":
            for x, other in (inputs, inputs[::-1]):
                signs = _signs(other, rank)
                if signs is not None and fact(x).shape == fact(value).shape:
                    return read(x, level) * np.stack([signs, np.ones_like(signs)] * 2, -1)
            if level != 1:
                return None
            self.arithmetic.append(value)
            left, right = (read(x, 0)[..., 0] for x in inputs)
            return np.stack([left, right, np.zeros_like(left), np.zeros_like(left)], -1)
        if level != 2:
            return None
        left, right = (read(x, 1)[..., :2] for x in inputs)
        if (left[..., 1] == ONE).any() or (right[..., 1] == ONE).any():
            return None
        self.arithmetic.append(value)
        return np.concatenate([left, right * [-1 if node.op_type == "Sub" else 1, 1]], -1)


def _width(dtype: ir.DataType | None) -> int:
    return dtype.bitwidth if dtype else 0


def _signs(value: ir.Value, rank: int) -> np.ndarray | None:
    """A constant of 1 and -1 that varies only in the tail. One of only ones may well be a table or a weight."""
    content, tail = fact(value).content, tail_of(value, rank)
    if content is None or tail is None or content.size != math.prod(tail) or content.dtype == object:
        return None
    numbers = content.astype(np.float64)
    return numbers.reshape(tail).astype(np.int64) if (np.abs(numbers) == 1).all() and (numbers < 0).any() else None
