"""A few kilobytes of evidence from which a report can draw a failure. Nothing here runs for a check that passes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opassay.checks.verdict import Verdict
from opassay.oracle.budget import Budget, deviation

# What a plot as wide as a phone can show.
_ROWS, _COLUMNS, _POINTS = 32, 64, 120
# Error over budget. A cell's digit is the number of these that it exceeds.
_EDGES = (0.1, 0.3, 1, 3, 10, 100, 1000)
# From a correct rounding to the whole of fp32's significand.
_ULP_EDGES = [2.0**power for power in range(-1, 25)]


def pictures(verdict: Verdict, actual: Tensor, budget: Budget) -> dict[str, Any]:
    """`actual` is real, and on the truth's device."""
    wrong = verdict.ratio > 1
    broken = wrong & ~(actual.double().isfinite() & budget.truth.isfinite())
    evidence = {"heat_map": _heat_map(verdict.ratio, broken), "scatter": scatter(actual, budget.truth, verdict.ratio)}
    if budget.format:
        evidence["ulps"] = _ulps(deviation(actual, budget.truth).abs_(), wrong, broken, budget)
    return evidence


def _heat_map(ratio: Tensor, broken: Tensor) -> dict[str, Any]:
    """A cell holds the worst of its elements, so a lone outlier shows. A row is a string, to keep run.json short."""
    levels = torch.bucketize(ratio.contiguous(), ratio.new_tensor(_EDGES), out_int32=True).to(torch.uint8)
    levels.masked_fill_(broken, len(_EDGES) + 1)
    axes = _telling_axes(ratio > 1)
    if others := [axis for axis in range(ratio.ndim) if axis not in axes]:
        levels = levels.amax(others)
    plane = torch.atleast_2d(levels).float()
    cells = F.adaptive_max_pool2d(plane[None], (min(len(plane), _ROWS), min(plane.shape[1], _COLUMNS)))[0]
    symbols = [*map(str, range(len(_EDGES) + 1)), "x"]
    rows = ["".join(symbols[level] for level in row) for row in cells.int().tolist()]
    return {"shape": list(ratio.shape), "axes": axes, "edges": list(_EDGES), "rows": rows}


def _telling_axes(wrong: Tensor) -> list[int]:
    """The two axes along which most indices are free of fault, or else the longest."""

    def interest(axis: int) -> tuple[int, int, int]:
        others = [other for other in range(wrong.ndim) if other != axis]
        return int((~(wrong.any(others) if others else wrong)).sum()), wrong.shape[axis], axis

    return sorted(sorted((axis for axis in range(wrong.ndim) if wrong.shape[axis] > 1), key=interest)[-2:])


def _ulps(error: Tensor, wrong: Tensor, broken: Tensor, budget: Budget) -> dict[str, Any]:
    """Bin i holds errors up to 2**(i - 1) ulps, and the last bin everything beyond 2**24."""
    assert budget.format
    finite = error.isfinite()
    ulp = budget.format.spacing(torch.atleast_1d(budget.truth)).view(error.shape)[finite]
    bins = torch.bucketize(error[finite] / ulp, ulp.new_tensor(_ULP_EDGES))
    counts = torch.bincount(bins)
    return {
        "format": budget.format.name,
        "counts": counts.tolist(),
        "over": torch.bincount(bins[wrong[finite]], minlength=len(counts)).tolist(),
        "nonfinite": int(broken.sum()),
        "honest": _short(float((budget.sigma[finite] / ulp).median())),
    }


def scatter(actual: Tensor, truth: Tensor, badness: Tensor) -> dict[str, Any]:
    """Elements from all over the tensor, and then the `worst` that have most `badness`."""
    count = truth.numel()
    worst = badness.flatten().nan_to_num(math.inf, math.inf).topk(min(_POINTS // 6, math.ceil(count / 6))).indices
    # An odd stride visits every column of the usual even widths.
    spread = torch.arange(0, count, math.ceil(count / _POINTS) | 1, device=worst.device)
    chosen = torch.cat([spread[~torch.isin(spread, worst)], worst])
    true, got = ([_short(value) for value in x.flatten()[chosen].double().tolist()] for x in (truth, actual))
    return {"true": true, "got": got, "worst": len(worst)}


def lowest_cosines(cosines: Tensor) -> dict[str, Any]:
    """The lowest in each run of rows."""
    lowest = -F.adaptive_max_pool1d(-cosines[None], min(len(cosines), _COLUMNS))[0]
    return {"rows": len(cosines), "lowest": [round(value, 9) for value in lowest.tolist()]}


def _short(value: float) -> float:
    return float(f"{value:.5g}")
