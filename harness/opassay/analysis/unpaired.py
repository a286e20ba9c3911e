"""The speed of a case in two runs that were timed apart.

The samples of one run share its process, its memory layout and its neighbours, so they understate how much the next
run will differ. That noise between runs is added to theirs.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from opassay.data.speed import Speed, Verdict, positive, verdict_of

NOISE = 0.03
"""The standard deviation of a time from run to run, where nothing better is known. Quiet machines show 1% to 2%."""
# The median absolute deviation of a normal distribution, in standard deviations.
_MAD = 0.6745
# A scale from fewer values than this is too often a half of the true one.
_ENOUGH = 10


@dataclass(frozen=True)
class Timing:
    median: float
    fastest: float
    quartile: float
    """The lower one. Other processes only ever add time, and on a busy machine they reach the median."""
    error: float
    """The standard error of the quartile's logarithm."""
    samples: Sequence[float]
    stated: bool
    """A figure with no scatter at all was written down, and not read from a clock."""


def timing_of(evidence: Mapping[str, Any]) -> Timing | None:
    rate = positive(evidence.get("rate"))
    median = positive(evidence.get("seconds")) or (rate and (positive(evidence.get("batch")) or 1) / rate)
    if not median:
        return None
    samples = _numbers(evidence.get("samples"))
    # pytest-benchmark gives these of all its samples, and saves the samples themselves only when it is asked to.
    fastest, quartile = (positive(evidence.get(key)) or median for key in ("fastest", "lower_quartile"))
    count = positive(evidence.get("rounds")) or 1
    if len(samples) > 1 and "lower_quartile" not in evidence:
        fastest, quartile, count = min(samples), statistics.quantiles(samples, method="inclusive")[0], len(samples)
    # A quarter of the samples lie on either side of the quartile, which gives their density there.
    gap = min(abs(math.log(quartile / fastest)), abs(math.log(median / quartile)))
    stated = len(set(samples or (fastest, median))) == 1 and len(samples) != 1 and evidence.get("rounds") != 1
    return Timing(median, fastest, quartile, 4 * gap * math.sqrt(0.25 * 0.75 / count), samples, stated)


def noise_across(pairs: Sequence[tuple[Timing, Timing]]) -> float:
    """Most cases do not change, so the scatter of their ratios shows how noisy these two runs were."""
    return _scale([math.log(new.quartile / old.quartile) for old, new in pairs]) or 0.0


def noise_in_history(evidence: Mapping[str, Any]) -> float | None:
    """From one recorded run of this case to the next."""
    trend = evidence.get("trend")
    points = trend.get("points") if isinstance(trend, dict) else None
    values = _numbers([p.get("value") for p in points if isinstance(p, dict)]) if isinstance(points, list) else []
    return _scale([math.log(after / before) for before, after in pairwise(values)])


def compare_timings(old: Timing, new: Timing, threshold: float, noise: float, risk: float) -> Speed:
    ratio = new.quartile / old.quartile
    spread = math.sqrt(2 * noise**2 + old.error**2 + new.error**2)
    if old == new and len(set(old.samples)) > 1:  # One measurement, given twice.
        spread = 0.0
    reach = math.exp(min(statistics.NormalDist().inv_cdf(1 - risk / 2) * spread, 50.0))
    # A neighbour that is busy through most of a run moves the quartile and not the best call. And a change that only
    # the slower calls show is not to be overlooked. So a verdict needs all three.
    (low, high), medians = sorted([ratio, new.fastest / old.fastest]), new.median / old.median
    interval = min(low / reach, medians), max(high * reach, medians)
    verdict = verdict_of(interval, threshold)
    remark = f"runs that are timed apart differ by {noise * 100:.2g}%" if verdict is Verdict.INCONCLUSIVE else ""
    return Speed(verdict, ratio, interval, threshold, new.median, old.median, remark=remark)


def _scale(differences: Sequence[float]) -> float | None:
    """The standard deviation of one run, from differences between two."""
    if len(differences) < _ENOUGH:
        return None
    centre = statistics.median(differences)
    return statistics.median(abs(x - centre) for x in differences) / _MAD / math.sqrt(2)


def _numbers(values: object) -> list[float]:
    return list(filter(None, map(positive, values))) if isinstance(values, list) else []
