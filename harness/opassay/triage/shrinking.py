"""Makes a kernel's failing arguments as small as they can be and still fail."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from torch import Tensor

Axis = tuple[int, int]
"""An argument, and one of its axes."""

# Up to this many axes of one size are also tried apart, since they may be equal by chance, as in a square product.
_FEW_AXES = 4


def shrunk(tensors: Sequence[Tensor], fails: Callable[[list[Tensor]], bool]) -> Iterator[list[Tensor]]:
    """Ever smaller slices of `tensors` on which it `fails`. Which axes belong together is found by trying."""
    current = list(tensors)
    tried: set[object] = set()
    while True:
        for plan in _plans(current):
            key = tuple(sorted(plan.items())), tuple(x.shape for x in current)
            if key not in tried and fails(smaller := _sliced(current, plan)):
                current = smaller
                yield current
                break
            tried.add(key)
        else:
            return


def _plans(tensors: Sequence[Tensor]) -> Iterator[dict[Axis, tuple[int, int]]]:
    """For each axis that changes, where its slice starts and how long it is."""
    sizes = {(i, axis): size for i, x in enumerate(tensors) for axis, size in enumerate(x.shape) if size > 1}
    for size in sorted(set(sizes.values()), reverse=True):
        same = [axis for axis in sizes if sizes[axis] == size]
        # A table of half the width, or a tensor of two halves.
        related = [axis for axis in sizes if sizes[axis] in (size, 2 * size, 3 * size)]
        groups = [same] + [related] * (related != same)
        if len(same) <= _FEW_AXES:
            groups += [list(some) for count in range(len(same) - 1, 0, -1) for some in combinations(same, count)]
        for group in groups:
            # One axis of length 1 among longer ones is a broadcast, which is another problem.
            for length in _lengths(size, least=1 if len(group) >= len(same) else 2):
                for start in (0, size - length):
                    yield {axis: (start * sizes[axis] // size, length * sizes[axis] // size) for axis in group}


def _lengths(size: int, least: int) -> list[int]:
    """Blocks are powers of two, so faults begin at one or just past it."""
    powers = [2**k + more for k in range(size.bit_length()) for more in (0, 1)]
    return sorted(length for length in {*powers, -(-size // 2), size - size // 4} if least <= length < size)


def _sliced(tensors: Sequence[Tensor], plan: dict[Axis, tuple[int, int]]) -> list[Tensor]:
    """A dense argument stays dense, and a strided one keeps its strides."""
    result = list(tensors)
    for (i, axis), (start, length) in plan.items():
        result[i] = result[i].narrow(axis, start, length)
    return [y.contiguous() if x.is_contiguous() else y for x, y in zip(tensors, result, strict=True)]
