"""Sizes that are known only at run time, as polynomials in symbols. Equal polynomials are equal sizes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache

# Sorted, with a symbol as often as it is a factor.
Product = tuple["Symbol", ...]


@dataclass(frozen=True, eq=False)
class Symbol:
    meaning: Hashable
    natural: bool
    """Whether it is known not to be negative."""


@dataclass(frozen=True)
class Unknown:
    terms: frozenset[tuple[Product, int]]

    def __add__(self, other: "Size") -> "Size":
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _size(total)

    def __mul__(self, other: "Size") -> "Size":
        total: Counter[Product] = Counter()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right, key=id))] += a * b
        return _size(total)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return meaning if isinstance(meaning := meaning_of(self), str) else "?"


Size = int | Unknown
Shape = tuple[Size, ...]


def _terms(size: Size) -> dict[Product, int]:
    return dict(size.terms) if isinstance(size, Unknown) else {(): int(size)}


def _size(terms: Mapping[Product, int]) -> Size:
    terms = {product: factor for product, factor in terms.items() if factor}
    return Unknown(frozenset(terms.items())) if any(terms) else terms.get((), 0)


def fresh(natural: bool = True, meaning: Hashable = None) -> Unknown:
    return _alone(Symbol(meaning, natural))


def _alone(symbol: Symbol) -> Unknown:
    return Unknown(frozenset({((symbol,), 1)}))


def named(meaning: Hashable, natural: bool = True) -> Unknown:
    """The same size wherever the meaning is the same."""
    return _named(natural, meaning)


_named = cache(fresh)


def symbols_of(size: Size) -> list[Unknown]:
    return [_alone(symbol) for product in _terms(size) for symbol in product]


def substituted(size: Size, value_of: Callable[[Unknown], Size]) -> Size:
    terms = _terms(size).items()
    return sum(math.prod((value_of(_alone(symbol)) for symbol in product), start=factor) for product, factor in terms)


def meaning_of(size: Size) -> Hashable:
    match list(_terms(size).items()):
        case [((symbol,), 1)]:
            return symbol.meaning
    return None


def is_natural(size: Size) -> bool:
    return all(factor >= 0 and all(symbol.natural for symbol in product) for product, factor in _terms(size).items())


def divided(a: Size, b: Size) -> Size:
    """Toward zero, as ONNX divides integers."""
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    # One term of the quotient is enough for sizes: (B*P + B*L) * 64 over (B*P + B*L) * 16.
    for product, factor in _terms(a).items():
        divisor, scale = next(iter(_terms(b).items()))
        if scale and not factor % scale and not Counter(divisor) - Counter(product):
            guess = _size({tuple(sorted((Counter(product) - Counter(divisor)).elements(), key=id)): factor // scale})
            if guess * b == a:
                return guess
    if len(_terms(b)) == 1 and len(_terms(a)) > 1:
        parts = [divided(_size({product: factor}), b) for product, factor in _terms(a).items()]
        if (total := sum(parts)) * b == a:
            return total
    return named(("quotient", a, b), is_natural(a) and is_natural(b))


def at_most(size: Size, limit: Size) -> Size:
    return size if size == limit else named(("least", size, limit))


def broadcast(a: Size, b: Size) -> Size:
    if a == b or b == 1 or _is_capped(b, a):
        return a
    if a == 1 or _is_capped(a, b):
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return named(("broadcast", _members(a) | _members(b)))


def _is_capped(size: Size, by: Size) -> bool:
    """A table that was cut to `by` entries cannot stretch an axis of that size."""
    meaning = meaning_of(size)
    return isinstance(meaning, tuple) and meaning[:2] == ("least", by)


def _members(size: Size) -> frozenset[Size]:
    meaning = meaning_of(size)
    return meaning[1] if isinstance(meaning, tuple) and meaning[0] == "broadcast" else frozenset({size})


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        result = tuple(map(broadcast, padded(result, rank), padded(shape, rank)))
    return result


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
