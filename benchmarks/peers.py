"""The comparisons that people use today, at their default tolerances. Each returns whether it flags."""

import numpy as np
import torch
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

G_LOGGER.module_severity = G_LOGGER.CRITICAL


def assert_close(actual, expected):
    try:
        torch.testing.assert_close(actual, expected)
    except (AssertionError, RuntimeError):
        return True
    return False


def allclose(actual, expected, rtol=1e-3, atol=1e-3):
    """MIGraphX's accuracy checker."""
    pairs = zip(actual, expected, strict=True)
    return not all(a.shape == b.shape and np.allclose(a, b, rtol, atol, equal_nan=True) for a, b in pairs)


def polygraphy(actual, expected):
    ours, theirs = (IterationResult({str(i): x for i, x in enumerate(xs)}) for xs in (actual, expected))
    with np.errstate(all="ignore"):
        return not all(CompareFunc.simple()(ours, theirs).values())
