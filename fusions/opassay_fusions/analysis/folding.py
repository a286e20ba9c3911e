"""What is known of one value, and arithmetic on contents that may hold unknown sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.sizes import Shape, Size, Unknown, divided, fresh, is_natural, named

LARGEST = 1024
"""Elements of the largest content that is followed."""


@dataclass(frozen=True, eq=False)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: np.ndarray | None = None
    """Its dtype is `object` if it holds an `Unknown`."""
    parts: Sequence["Fact"] = ()
    """Of a sequence."""

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise ValueError("the shape is not known")
        return self.shape

    @property
    def sizes(self) -> list[Size]:
        """The entries of a small tensor of integers, each a new symbol if nothing is known of it."""
        if self.content is not None:
            return list(self.content.ravel().tolist())
        count: Any = math.prod(self.dims)
        return [fresh(natural=False) for _ in range(min(count, LARGEST))]


def folded(dtype: ir.DataType | None, shape: Shape, compute: Callable[..., Any], *inputs: Fact) -> Fact:
    """With a content if every input has one, and the result is small."""
    count = math.prod(shape)
    if dtype is None or not isinstance(count, int) or count > LARGEST or any(x.content is None for x in inputs):
        return Fact(dtype, shape)
    content = np.asarray(compute(*(x.content for x in inputs))).reshape(shape)  # type: ignore[arg-type]
    if content.dtype == object and any(isinstance(entry, Unknown) for entry in content.flat):
        return Fact(
            dtype, shape, content if dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL) else None
        )
    return Fact(dtype, shape, content.astype(dtype.numpy()))


def _entrywise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: np.frompyfunc(function, len(arrays), 1)(*(x.astype(object) for x in arrays))


def _quotient(a: Any, b: Any) -> Any:
    return divided(a, b) if isinstance(a, int | Unknown) else a / b


def _remainder(a: Any, b: Any) -> Any:
    """Exporters use it to make an axis positive. `_arithmetic` keeps C's remainder away from here."""
    return operator.index(a) % operator.index(b)


def _equal(a: Any, b: Any) -> Any:
    difference = a - b
    if not isinstance(difference, Unknown):
        return difference == 0
    return False if is_natural(difference - 1) or is_natural(-difference - 1) else named(("equal", a, b))


def _where(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, Unknown):
        return a if a == b else named(("where", condition, a, b), is_natural(a) and is_natural(b))
    return a if condition else b


_ON_ENTRIES: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: x if isinstance(x, Unknown) and is_natural(x) else abs(x),
    "Add": operator.add,
    "Div": _quotient,
    "Equal": _equal,
    "Identity": lambda x: x,
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": math.sqrt,
    "Sub": operator.sub,
    "Where": _where,
}
ARITHMETIC = {name: _entrywise(function) for name, function in _ON_ENTRIES.items()}
