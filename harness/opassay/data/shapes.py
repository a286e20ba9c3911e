"""`--shape`, and sizes for the free dimensions that it leaves open."""

import math
import re
from collections.abc import Sequence

from opassay.data.binding import Spec
from opassay.data.errors import UsageError
from opassay.data.memory import free_bytes

Shape = tuple[int, ...]

# More than one sample, so that faults across a batch show; and sizes that strided layers can halve.
_BATCH, _CHANNELS, _SIDE, _LENGTH = 2, 3, 64, 32


def parse_shapes(options: Sequence[str]) -> dict[str, Shape]:
    shapes = {}
    for option in options:
        match = re.fullmatch(
            r"(.+?)\s*(?:=|:(?=[^=:]*$))\s*[\[(]?\s*(\d+(?:\s*[xX,]\s*\d+)*),?\s*[\])]?", option.strip()
        )
        if not match:
            raise UsageError(f"Cannot read --shape '{option}'. Write it as NAME=1x128.")
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2])))
    return shapes


def resolve_shapes(
    specs: Sequence[Spec], given: dict[str, Shape], notes: list[str], batch: int | None = None
) -> dict[str, Shape]:
    """A size for one input or one named dimension carries over to every input that shares the dimension."""
    by_name = {spec.name: spec for spec in specs}
    free = list(dict.fromkeys(dim for spec in specs for dim in spec.shape or () if isinstance(dim, str) and dim))
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name in by_name:
            if not by_name[name].accepts(shape):
                raise UsageError(
                    f"--shape gives '{name}' the shape {list(shape)}, and the model takes {by_name[name].declared}. "
                    "Change only the named dimensions."
                )
            sizes |= dict(zip(_keys(by_name[name]), shape, strict=False))
        elif name in free and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            known = ", ".join(f"{spec.name} {spec.declared}" for spec in specs) or "none"
            raise UsageError(f"--shape names '{name}', which is no input of the model. Its inputs are: {known}.")
    if batch:
        sizes = _batch_sizes(specs, batch, sizes) | sizes
    shapes, guessed = {}, []
    for spec in specs:
        if spec.name in given:
            shapes[spec.name] = given[spec.name]
            continue
        if spec.shape is None:
            raise UsageError(
                f"Input '{spec.name}' declares no shape. Give it with --shape {spec.name}=1x128, or pass --inputs."
            )
        dims = []
        for axis, (dim, key) in enumerate(zip(spec.shape, _keys(spec), strict=True)):
            if isinstance(dim, str) and key not in sizes:
                sizes[key] = _guess(dim, axis, len(spec.shape), sizes)
                guessed.append(f"{dim or f'axis {axis} of {spec.name}'}={sizes[key]}")
            dims.append(sizes[key] if isinstance(dim, str) else dim)
        shapes[spec.name] = tuple(dims)
    if guessed:
        notes.append(f"free dimensions were set to {', '.join(guessed)}; choose others with --shape")
    for name, shape in shapes.items():
        # The array, its float64 truth, and at least two noisy copies.
        need, room = 32 * math.prod(max(size, 1) for size in shape), free_bytes()
        if need > room:
            raise UsageError(
                f"Input '{name}' of shape {list(shape)} needs about {need / 2**30:,.0f} GiB of memory to judge, and "
                f"{room / 2**30:.0f} GiB is free. Give a smaller --shape."
            )
    return shapes


def _batch_sizes(specs: Sequence[Spec], batch: int, sizes: dict[str, int]) -> dict[str, int]:
    """`sizes` are those from --shape, which go first."""
    free = [
        (key, axis, _is_batch(dim, axis, len(spec.shape or ())))
        for spec in specs
        for axis, (dim, key) in enumerate(zip(spec.shape or (), _keys(spec), strict=True))
        if isinstance(dim, str)
    ]
    keys = [key for key, _, is_batch in free if is_batch] or [key for key, axis, _ in free if axis == 0]
    if keys and all(sizes.get(key, batch) != batch for key in keys):
        raise UsageError(f"--batch {batch} disagrees with --shape, which sets it to {sizes[keys[0]]}. Leave one out.")
    if not keys and not any(spec.shape and spec.shape[0] == batch for spec in specs):
        known = ", ".join(f"{spec.name} {spec.declared}" for spec in specs) or "none"
        raise UsageError(f"The model has no free batch dimension. Its inputs are: {known}. Leave --batch out.")
    return dict.fromkeys(keys, batch)


def _is_batch(name: str, axis: int, rank: int) -> bool:
    return "batch" in name.lower() or (axis == 0 and rank > 1)


def _keys(spec: Spec) -> list[str]:
    """Unnamed free dimensions are taken to agree across inputs of the same rank."""
    shape = spec.shape or ()
    return [(dim or f"{axis}/{len(shape)}") if isinstance(dim, str) else "" for axis, dim in enumerate(shape)]


def _guess(name: str, axis: int, rank: int, sizes: dict[str, int]) -> int:
    if len(terms := [term.strip() for term in name.split("+")]) > 1:  # such as "past_length + length"
        return sum(int(term) if term.isdigit() else sizes.setdefault(term, _LENGTH) for term in terms)
    name = name.lower()
    if _is_batch(name, axis, rank):
        return _BATCH
    if "channel" in name:
        return _CHANNELS
    return _SIDE if rank == 4 and axis > 1 and "seq" not in name and "length" not in name else _LENGTH
