"""Cases: a reference, its candidates, example inputs and dtypes. Plain data."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from opassay.data.errors import UsageError

Function = Callable[..., Any]
Inputs = Callable[[], Any]

DECLARED = "__opassay_cases__"
"""The global in which a module keeps every case that it has declared."""

# The dtype names that users type, and torch's name for each.
DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


@dataclass(frozen=True)
class Fixed:
    """A budget picked by hand: `|got - true| <= atol + rtol * |true|` for every element."""

    atol: float
    rtol: float

    def __post_init__(self) -> None:
        for value in (self.atol, self.rtol):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise UsageError(f"{value!r} is no tolerance. Give Fixed finite numbers of 0 or more.")


@dataclass(frozen=True)
class KernelCase:
    name: str
    reference: Function
    candidates: Mapping[str, Function]
    inputs: Sequence[Inputs]
    dtypes: Sequence[str]
    domains: Mapping[int, str] = field(default_factory=dict)
    budget: Fixed | None = None
    deterministic: bool = True

    def __call__(self, *args: Any) -> Any:
        return self.reference(*args)


@dataclass(frozen=True)
class GraphCase:
    """An ONNX graph, to be judged on every installed backend."""

    name: str
    model: Callable[[], Any]
    """Returns an `onnx.ModelProto`."""
    inputs: Inputs | None = None
    """Returns arrays by input name. Without it, inputs are generated."""
    dtypes: Sequence[str] = ("fp32",)


def case(
    *candidates: Function,
    inputs: Inputs | Sequence[Inputs],
    dtypes: Sequence[str] = ("fp32",),
    domains: Mapping[int, str] | None = None,
    budget: Fixed | None = None,
    deterministic: bool = True,
) -> Callable[[Function], KernelCase]:
    """Declare that `candidates` compute the decorated function, for `opassay run` to check.

    `inputs` returns a tuple of example arguments; give a list of such functions for several shapes. Their
    float tensors are cast to each of `dtypes`. `domains` and `budget` are as in `check`. Every repeat must
    give the same bits, unless `deterministic` is false.
    """
    makers = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    dtypes = [dtypes] if isinstance(dtypes, str) else list(dtypes)
    if not candidates or not all(map(callable, candidates)):
        raise UsageError("A case needs something to check. Write @oa.case(my_kernel, inputs=...).")
    if not makers or not all(map(callable, makers)):
        raise UsageError("`inputs` must make the arguments, not hold them. Write inputs=lambda: (x, y).")
    if not dtypes or any(dtype not in DTYPES for dtype in dtypes):
        raise UsageError(f"The dtypes {dtypes} are not known. Choose from {', '.join(DTYPES)}.")
    names = [name_of(candidate) for candidate in candidates]
    names = [name if names.count(name) == 1 else f"{name}{i}" for i, name in enumerate(names)]
    named = dict(zip(names, candidates, strict=True))

    def declare(reference: Function) -> KernelCase:
        name = name_of(reference)
        declared = KernelCase(name, reference, named, makers, dtypes, dict(domains or {}), budget, deterministic)
        # A case that is declared in a loop, or under a name used twice, must not be lost with its name.
        sys._getframe(1).f_globals.setdefault(DECLARED, []).append(declared)
        return declared

    return declare


def name_of(function: Function) -> str:
    function = getattr(function, "func", function)  # through functools.partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
