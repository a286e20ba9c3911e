"""What passes between `opassay bench` and the processes that do its timing. The parent needs no torch for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from opassay.engine.collect import Item


@dataclass(frozen=True)
class ModelOptions:
    backend: str | None = None
    dtype: str | None = None
    inputs: Sequence[str] = ()
    shapes: Sequence[str] = ()
    against: Path | None = None


@dataclass(frozen=True)
class ModelItem:
    """A model file, as an `Item` is a case."""

    path: Path
    case: str
    runner: str
    dtype: str
    iterations: Sequence[dict[str, np.ndarray]] = field(repr=False, compare=False)
    """All are judged, and the first is timed."""
    original: Path | None = None
    guessed: bool = False

    @property
    def id(self) -> str:
        return "-".join([self.case, self.runner, *([] if self.dtype == "own" else [self.dtype])])


@dataclass(frozen=True)
class Entry:
    item: Item | ModelItem
    variant: dict[str, str]
    threshold: float | None = None
    """The case's own."""


@dataclass(frozen=True)
class Prepared:
    """A workload that has been built and called once."""

    first_seconds: float
    inputs: str
    """Their types and shapes. Times on different inputs cannot be compared."""
    batch: int = 1


def is_pretrained(item: Item | ModelItem) -> bool:
    return isinstance(item, Item) and item.model is not None


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
