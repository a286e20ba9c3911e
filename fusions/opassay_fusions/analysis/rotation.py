"""Recognises a rotation of pairs of features by what each feature is made of, and not by how that is spelled."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.columns import Columns
from opassay_fusions.analysis.facts import fact
from opassay_fusions.analysis.features import ONE, Source, Sums


class NoRotation(Exception):
    """It multiplies features by tables as a rotation does, and is none. The message says why."""


@dataclass(frozen=True)
class Selection:
    """Some elements of the tail of a value."""

    value: ir.Value
    rank: int
    columns: tuple[int, ...]
    negated: bool = False


@dataclass(frozen=True)
class Rotation:
    x: Selection
    cos: Selection
    """One column for each pair."""
    sin: Selection
    interleaved: bool
    full_tables: bool
    """Whether the graph holds each entry of the tables twice."""


def rotation_in(sums: Sums, terms: np.ndarray, columns: Columns) -> Rotation | None:
    """`terms` are the [p, q, r, s] of each feature. None if they do not look like a rotation at all."""
    rotated = terms[:, 2] != 0
    width = int(rotated.sum())
    if not width or not (terms[~rotated, 1] == ONE).all():
        return None
    refusal = None
    # A complex product treats its factors alike, so the one that is x has to be found by trying.
    for source in dict.fromkeys(map(sums.source_of, terms[rotated][0, :2])):
        assert source is not None
        if (products := _by_feature(terms[rotated], source)) is None:
            continue
        for order in _orders(sums, products[0], len(terms)):
            try:
                if width % 2 or not rotated[:width].all():
                    raise NoRotation("the features that rotate are not an even number at the start of the last axis")
                return _rotation(sums, source, order, products, terms[width:, 0], columns)
            except NoRotation as reason:
                refusal = refusal or reason
    if refusal:
        raise refusal
    return None


def _orders(sums: Sums, features: np.ndarray, count: int) -> list[np.ndarray]:
    """How x may lie in its source: as it is, with neighbours parted as in DeepSeek, or as some value has it."""
    order, width = features.min() + np.arange(count), len(features)
    parted = np.concatenate([order[:width:2], order[1:width:2], order[width:]])
    return [
        order,
        parted,
        *(x for x in sums.plain.values() if len(x) == count and set(x[:width]) == set(features.flat)),
    ]


def _by_feature(terms: np.ndarray, source: Source) -> tuple[np.ndarray, np.ndarray] | None:
    """For both products of each feature: the element of `source` in it, and its signed other factor."""
    pairs = terms.reshape(-1, 2, 2)
    own = (np.abs(pairs) >= source.first) & (np.abs(pairs) < source.first + source.count)
    if not (own.sum(-1) == 1).all():
        return None
    features, factors = pairs[own].reshape(-1, 2), pairs[~own].reshape(-1, 2)
    return (
        None
        if (np.abs(features[:, 0]) == np.abs(features[:, 1])).all()
        else (np.abs(features), factors * np.sign(features))
    )


def _rotation(
    sums: Sums,
    source: Source,
    order: np.ndarray,
    products: tuple[np.ndarray, np.ndarray],
    passed: np.ndarray,
    columns: Columns,
) -> Rotation:
    features, factors = products
    width = len(features)
    own, half = order[:width], width // 2
    # With one pair the layouts are the same.
    by_halves, by_neighbours = (
        np.array_equal(np.sort(features), np.sort(np.stack([own, partners], -1)))
        for partners in (np.roll(own, half), own.reshape(-1, 2)[:, ::-1].ravel())
    )
    interleaved = not by_halves
    if not (by_halves or by_neighbours):
        raise NoRotation("the features are paired neither half against half, nor with their neighbours")
    if not np.array_equal(passed, order[width:]) or order.max() >= source.first + source.count:
        raise NoRotation("the features that do not rotate are not the rest of the same tensor, unchanged")
    straight = features == own[:, None]
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    cos, sin = factors[straight], factors[~straight]
    for name, a, b in (("cosine", cos[first], cos[second]), ("sine", -sin[first], sin[second])):
        if not np.array_equal(a, b) and _classes(sums, a, columns) != _classes(sums, b, columns):
            raise NoRotation(
                f"it cannot be proved that both features of each pair get the same {name}, with the signs of a rotation"
            )
    whole = next((value for value, numbers in sums.plain.items() if np.array_equal(numbers, order)), None)
    x = _selection(sums, order) if whole is None else Selection(whole, 1, tuple(range(len(order))))
    sines = sin[second] if sin[second][0] > 0 > -sin[first][0] else -sin[first]
    full = not np.array_equal(cos[first], cos[second])
    return Rotation(x, _selection(sums, cos[first]), _selection(sums, sines), interleaved, full)


def _selection(sums: Sums, numbers: np.ndarray) -> Selection:
    source = sums.source_of(numbers[0])
    if source is None or sums.source_of(numbers.max()) != source or sums.source_of(numbers.min()) != source:
        for value, held in sums.plain.items():  # It was put together, as in Qwen2-VL.
            positions = {number: i for i, number in enumerate(held.tolist())}
            for sign in (1, -1):
                if all(number in positions for number in sign * numbers):
                    return Selection(value, 1, tuple(positions[number] for number in sign * numbers), sign < 0)
        raise NoRotation("a table is spread over several tensors")
    if len(set(np.sign(numbers))) > 1:
        raise NoRotation("only some columns of a table are negated")
    return Selection(source.value, source.rank, tuple((np.abs(numbers) - source.first).tolist()), bool(numbers[0] < 0))


def _classes(sums: Sums, numbers: np.ndarray, columns: Columns) -> list[tuple[object, int]]:
    """Equal only for entries that are equal, and that are broadcast alike."""
    found: list[tuple[object, int]] = []
    for number in numbers.tolist():
        source = sums.source_of(number)
        assert source is not None
        column = columns.read(source.value, source.rank).flat[abs(number) - source.first]
        found.append((fact(source.value).dims[: -source.rank or None], int(column * np.sign(number))))
    return found
