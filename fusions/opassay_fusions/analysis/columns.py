"""Which columns of a table are provably the same, whether it is stored or computed at run time."""

import math
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.facts import FLOATS, constant, fact
from opassay_fusions.analysis.features import DEPTH, RESHAPES, rearranged, tail_of
from opassay_fusions.analysis.inference import UNARY
from opassay_fusions.analysis.structure import inputs_of, part_of


class Columns:
    """Equal columns get the same number, and a negated one gets its negative."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[ir.Value, int], np.ndarray] = {}

    def read(self, value: ir.Value, rank: int, depth: int = DEPTH) -> np.ndarray:
        if (value, rank) not in self._known:
            tail = tail_of(value, rank) or ()
            found = self._through(value, rank, depth - 1) if depth else None
            if found is None:
                found = self._named(value, np.arange(math.prod(tail)).reshape(tail))
            self._known[value, rank] = np.broadcast_to(found, tail)
        return self._known[value, rank]

    def _number(self, meaning: Hashable) -> int:
        return self._numbers.setdefault(meaning, len(self._numbers) + 1)

    def _named(self, step: Hashable, *arrays: np.ndarray) -> np.ndarray:
        columns = np.broadcast_arrays(*arrays)
        entries = zip(*(x.ravel().tolist() for x in columns), strict=True)
        return np.array([self._number((step, columns[0].ndim, *entry)) for entry in entries]).reshape(columns[0].shape)

    def _through(self, value: ir.Value, rank: int, depth: int) -> np.ndarray | None:
        tail, node = tail_of(value, rank) or (), value.producer()
        if (content := constant(value)) is not None:
            return np.array(
                [self._of_column(c, content.shape[:-rank]) for c in content.reshape(-1, math.prod(tail)).T]
            ).reshape(tail)
        if node is None or node.domain:
            return None
        if (moved := rearranged(value, rank, lambda x, inner: self.read(x, inner, depth))) is not None:
            return moved
        inputs, kind = inputs_of(node), node.op_type
        if kind in UNARY or kind in ("Add", "Sub", "Mul", "Div", "Neg", "Cast", "CastLike", "Identity"):
            inputs = inputs[:1] if kind == "CastLike" else inputs
            if any(tail_of(x, rank) is None for x in inputs):
                return None
            arrays = [self.read(x, rank, depth) for x in inputs]
            step = kind, fact(value).dtype, repr(list(node.attributes.values()))
            if kind in ("Neg", "Identity"):
                return -arrays[0] if kind == "Neg" else arrays[0]
            if kind in ("Mul", "Div", "Sin") or (kind.startswith("Cast") and fact(value).dtype in FLOATS):
                return math.prod(map(np.sign, arrays)) * self._named(step, *map(np.abs, arrays))
            return self._named(step, *arrays)
        if kind in ("Expand", "Tile") and tail_of(inputs[0], rank) == (1,) * rank:
            return self._named(node, self.read(inputs[0], rank, depth))
        carriers = _carriers(node, rank)
        if not carriers or any(tail_of(x, rank) != tail or len(fact(x).dims) < rank for x in carriers):
            return None
        arrays = [self.read(x, rank, depth) for x in carriers]
        if len(arrays) > 1:
            return self._named(node, *arrays)
        # Two nodes that do the same are the same step.
        others = tuple(
            x if (c := constant(x)) is None else (c.shape, c.tobytes()) for x in inputs if x is not carriers[0]
        )
        same = kind, repr(list(node.attributes.values())), others, fact(value).dims[:-rank]
        return np.sign(arrays[0]) * self._named(same, np.abs(arrays[0]))

    def _of_column(self, column: np.ndarray, shape: tuple[int, ...]) -> int:
        numbers = column.astype(np.float64)
        sign = -1 if numbers[np.argmax(numbers != 0)] < 0 else 1
        return sign * self._number((shape, (sign * numbers + 0.0).tobytes()))


def _carriers(node: ir.Node, rank: int) -> list[ir.Value]:
    """The inputs whose tails pass through a node that works on the leading axes alone."""
    inputs, kind = inputs_of(node), node.op_type
    shape = fact(inputs[0]).shape if inputs else None
    if shape is None:
        return []
    lead, axis = len(shape) - rank, node.attributes.get_int("axis", 0) % max(len(shape), 1)
    if kind in (*RESHAPES, "Expand", "Tile") or (kind == "Gather" and axis < lead):
        return inputs[:1]
    if kind in ("Concat", "GatherElements") and axis < lead:
        return inputs
    if kind == "MatMul" and rank == 1 and len(fact(inputs[1]).shape or ()) > 1:
        return inputs[1:]
    if kind == "GatherND":
        reach = (fact(inputs[1]).shape or (None,))[-1]
        return inputs[:1] if isinstance(reach, int) and reach + node.attributes.get_int("batch_dims", 0) <= lead else []
    if kind == "Transpose":
        return inputs if list(node.attributes.get_ints("perm", [])[lead:]) == list(range(lead, len(shape))) else []
    part = part_of(node.outputs[0]) if kind == "Slice" else None
    return inputs[:1] if part and part.axis is not None and part.axis < lead else []
