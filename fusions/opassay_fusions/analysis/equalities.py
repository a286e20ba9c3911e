"""Sizes that must be equal for a graph to run at all, such as the two sides of a MatMul's shared axis."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from opassay_fusions.analysis.folding import Fact
from opassay_fusions.analysis.sizes import (
    Size,
    Unknown,
    at_most,
    broadcast,
    divided,
    is_natural,
    meaning_of,
    named,
    substituted,
    symbols_of,
)

Equation = tuple[Size, Size]


def demanded(node: ir.Node, inputs: Sequence[Fact | None], outputs: Sequence[Fact]) -> Iterator[Equation]:
    """What a standard operator demands of its operands. A broadcast demands nothing, since either size may be 1."""
    shapes = [x.shape for x in inputs if x is not None and x.shape]
    if node.domain or not inputs or not shapes or inputs[0] is None or not inputs[0].shape:
        return
    first, whole = shapes[0], len(shapes) == len(inputs)
    if node.op_type == "MatMul" and whole:
        yield first[-1], shapes[1][-2:][0]
    elif node.op_type == "Gemm" and len(shapes) > 1 and inputs[1] and inputs[1].shape:
        get = node.attributes.get_int
        yield first[0 if get("transA") else -1], shapes[1][-1 if get("transB") else 0]
    elif node.op_type == "Concat" and (axis := node.attributes.get_int("axis")) is not None:
        for other in (shape for shape in shapes[1:] if len(shape) == len(first)):
            yield from (pair for i, pair in enumerate(zip(first, other, strict=True)) if i != axis % len(first))
    elif node.op_type == "Reshape" and outputs[0].shape is not None and 0 not in first:
        before, after = list(first), list(outputs[0].shape)
        for size in first:  # No tensor is taken to be empty, so a common factor cancels.
            if size in after:
                before.remove(size)
                after.remove(size)
        yield math.prod(before), math.prod(after)


class Solution:
    """Writes each size in as few symbols as the equations allow."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        self._values: dict[Unknown, Size] = {}
        self._open: set[Unknown] = set()
        self._known: dict[Unknown, Size] = {}
        # One equation can make an earlier one solvable. Each round that changes anything settles at least one.
        for _ in equations:
            if not [pair for pair in equations if self._learn(*pair)]:
                break

    def __call__(self, size: Size) -> Size:
        return size if isinstance(size, int) or not self._values else substituted(size, self._symbol)

    def _learn(self, a: Size, b: Size) -> bool:
        a, b = self(a), self(b)
        if a == b:
            return False
        # A derived size gives way before a name does, and the right side before the left.
        for symbol, other in sorted([(b, a), (a, b)], key=lambda pair: isinstance(meaning_of(pair[0]), str)):
            if isinstance(symbol, Unknown) and symbols_of(symbol) == [symbol] and symbol not in _within(other):
                self._values[symbol] = other
                self._known.clear()
                return True
        return False

    def _symbol(self, symbol: Unknown) -> Size:
        if symbol in self._open:  # It is equal to something that is made of itself.
            return symbol
        if symbol not in self._known:
            self._open.add(symbol)
            again = self._values[symbol] if symbol in self._values else self._rederived(symbol)
            self._known[symbol] = self(again)
            self._open.remove(symbol)
        return self._known[symbol]

    def _rederived(self, symbol: Unknown) -> Size:
        meaning: Any = meaning_of(symbol)
        match meaning:
            case ("broadcast", frozenset(members)):
                sizes = set(map(self, members))
                # Those that another absorbs go first, so that the order of a set cannot matter.
                kept = [a for a in sizes if all(a == b or broadcast(b, a) != b for b in sizes)]
                return reduce(broadcast, kept) if kept else symbol
            case ("quotient", a, b) if self(b) != 0:
                return divided(self(a), self(b))
            case ("least", a, b):
                return at_most(self(a), self(b))
            case (str(kind), *parts):
                return named((kind, *(self(x) if isinstance(x, Unknown) else x for x in parts)), is_natural(symbol))
        return symbol


def _within(size: Size) -> Iterator[Unknown]:
    """Every symbol that a size is made of, however deep."""
    for symbol in symbols_of(size):
        yield symbol
        meaning = meaning_of(symbol)
        for part in meaning[1:] if isinstance(meaning, tuple) else ():
            for inner in part if isinstance(part, frozenset) else [part]:
                yield from _within(inner) if isinstance(inner, Unknown) else ()
