"""libdevice for Triton's interpreter, which has none: each function is computed in float64 and rounded once."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import SkipTest
from unittest.mock import patch

import numpy as np

_AS_IN_NUMPY = "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot log log10 log1p log2 rint sin sinh sqrt"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_AS_IN_NUMPY.split(), "tan", "tanh", "trunc")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: np.vectorize(getattr(math, name), [np.float64]) for name in ("erf", "erfc")},
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def supply_libdevice(namespace: dict[str, Any], stack: ExitStack) -> None:
    """For a kernel's module, whether it imported libdevice or its functions, until `stack` closes."""
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as for_cuda

    modules = [libdevice, for_cuda]
    if not hasattr(libdevice, "supplied"):
        stack.enter_context(patch.object(libdevice, "supplied", True, create=True))
        for module in modules:
            stack.enter_context(patch.dict(vars(module), _replacements(vars(module), modules)))
    for name, replacement in _replacements(namespace, modules).items():
        stack.callback(namespace.__setitem__, name, namespace[name])
        namespace[name] = replacement


def _replacements(namespace: dict[str, Any], modules: list[ModuleType]) -> dict[str, Any]:
    homes = {module.__name__ for module in modules}
    functions = {name: x for name, x in namespace.items() if type(x).__name__ == "function" and x.__module__ in homes}
    return {name: _Function(x) for name, x in functions.items()}


class _Function:
    def __init__(self, original: Callable[..., Any]) -> None:
        self._name = original.__name__

    def __call__(self, *operands: Any) -> Any:
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        if self._name not in _FUNCTIONS:
            raise SkipTest(f"Triton's interpreter has no libdevice.{self._name}. Use a GPU")
        arrays = [
            np.asarray(y.handle.data if isinstance(y, tl.tensor) else getattr(y, "value", y), np.float64)
            for y in operands
        ]
        lead = max(
            (y for y in operands if isinstance(y, tl.tensor)), key=lambda y: (y.dtype.is_floating(), len(y.shape))
        )
        result = _FUNCTIONS[self._name](*arrays).astype(lead.handle.data.dtype)
        kind = tl.block_type(lead.dtype, list(result.shape)) if lead.shape else lead.dtype
        return tl.tensor(TensorHandle(result, lead.dtype), kind)
