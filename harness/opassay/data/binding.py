"""Matches the user's arrays to a model's inputs or outputs, by name, shape and dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opassay.data.errors import UsageError

Arrays = Mapping[str | int, np.ndarray]
"""By name, or by position where the file gives no names."""


@dataclass(frozen=True)
class Spec:
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    """A free dimension is its name, which may be empty. None if even the rank is unknown."""

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(want, str) or want == got for want, got in pairs)

    @property
    def declared(self) -> str:
        return f"[{', '.join(str(dim) if dim != '' else '?' for dim in self.shape or ())}]"


def bind_inputs(arrays: Arrays, specs: Sequence[Spec], source: str, notes: list[str]) -> dict[str, np.ndarray]:
    bound = _by_name(arrays, specs, "input", source, notes)
    for spec in specs:
        array = bound[spec.name]
        if not spec.accepts(array.shape):
            raise UsageError(
                f"Input '{spec.name}' in {source} has shape {list(array.shape)}, and the model takes {spec.declared}. "
                "Save it in that shape."
            )
        converted = lossless(array, spec.dtype)
        if converted is None:
            raise UsageError(
                f"Input '{spec.name}' in {source} is {array.dtype}, and the model takes {spec.dtype}, which cannot "
                f"hold these values exactly. Convert it with .astype('{spec.dtype}') and save it again."
            )
        if array.dtype.name != spec.dtype.name:
            notes.append(f"input '{spec.name}' was {array.dtype.name}, and is used as {spec.dtype} without loss")
        bound[spec.name] = converted
    return bound


def bind_outputs(arrays: Arrays, specs: Sequence[Spec], source: str, notes: list[str]) -> dict[str, np.ndarray]:
    """Floats are judged as they were stored. Their shapes are checked later, against the truth."""
    bound = _by_name(arrays, specs, "output", source, notes)
    for spec in specs:
        array = bound[spec.name]
        floats = are_floats(array.dtype, spec.dtype)
        converted = lossless(array, spec.dtype)
        if converted is None and floats:
            converted = array.astype(np.float64)
        if converted is None or (are_floats(spec.dtype) and not floats):
            raise UsageError(
                f"Output '{spec.name}' in {source} is {array.dtype}, and the model gives {spec.dtype}. "
                "Save the runtime's outputs without converting them."
            )
        if array.dtype.name != spec.dtype.name:
            narrower = floats and array.itemsize < spec.dtype.itemsize
            advice = "; if the runtime computed in that precision, say so with --dtype" if narrower else ""
            notes.append(f"output '{spec.name}' was stored as {array.dtype.name}, not {spec.dtype}{advice}")
        bound[spec.name] = converted
    return bound


def are_floats(*dtypes: np.dtype) -> bool:
    """By name, since numpy does not count bfloat16 and fp8 among its floats."""
    return all("float" in dtype.name for dtype in dtypes)


def lossless(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The array in `dtype`, or None if that would change a value."""
    if array.dtype == dtype:
        return np.require(array, requirements="C")
    numeric = array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes"
    if not numeric or (array.dtype.kind == "c" and dtype.kind != "c"):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        back = converted.astype(array.dtype)
        same = (back == array) | ((back != back) & (array != array))
        return converted if (same & ((converted < 0) == (array < 0))).all() else None


def _by_name(arrays: Arrays, specs: Sequence[Spec], role: str, source: str, notes: list[str]) -> dict[str, np.ndarray]:
    names = [spec.name for spec in specs]
    named: dict[str, np.ndarray] = {}
    for key, array in arrays.items():
        name = key if isinstance(key, str) else names[key] if key < len(names) else f"number {key}"
        if name in named:
            raise UsageError(f"{role.capitalize()} '{name}' is given twice in {source}. Keep one.")
        named[name] = array
    if missing := [name for name in names if name not in named]:
        held = _listed([key if isinstance(key, str) else "an unnamed array" for key in arrays]) or "nothing"
        raise UsageError(
            f"There is no {role} named {_listed(missing)} in {source}, which holds {held}. "
            f"Store the arrays under the model's names ({_listed(names)}), or give --{role}s NAME=FILE for each."
        )
    if extra := [name for name in named if name not in names]:
        notes.append(f"{_listed(extra)} in {source} is no {role} of the model, and was ignored")
    return {name: named[name] for name in names}


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(name if " " in name else f"'{name}'" for name in names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
