"""The speed of a case in two runs that were timed apart.

The samples of one run share its process, its memory layout and its neighbours, so they understate how much the next
run will differ. That noise between runs is added to theirs.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

from opassay.data.speed import Speed, Verdict, positive, verdict_of

NOISE = 0.02
"""The standard deviation of a time from run to run, where nothing better is known. Quiet machines show 1% to 2%."""
# With these, a slowdown of 10% is called among 1,000 steady cases, and one of 15% among a few, whatever the others do.
_OF_A_LONER, _MOST_OF_A_FEW = 0.015, 0.03
# A history can promise too much: its machine may have been quiet so far.
_LEAST_RECORDED = 0.01
# A change this large says nothing of the noise. Were it counted, many regressions would excuse each other.
_NEVER_NOISE = math.log(1.5)
# A scale from fewer than ten values is too often a half of the true one, and from fewer than four it is none.
_ENOUGH, _FEWEST = 10, 4
# The lower quartile of |a - b|, for unit normals.
_QUARTILE_GAP = 0.4506
# More values than this add little to a scale, and their pairs are many.
_MOST_PAIRED = 100
# The best of some hundred calls lies this many standard deviations below the usual one.
_BEST_CALL = 3.0
# With this much, a slowdown of 20% is still called. A busy host can do more to a virtual machine.
_MOST_WANDER = 0.05
# A normal distribution has 95% within this many standard deviations.
_Z = 1.96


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

    @property
    def wander(self) -> float:
        """A machine that changes its pace within a run does so between runs too. The best call shows how far."""
        return min(abs(math.log(self.median / self.fastest)) / _BEST_CALL, _MOST_WANDER)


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


@dataclass(frozen=True)
class Noise:
    """How far a time may move between two runs of the same code."""

    scatter: float
    """The standard deviation of one run's logarithm."""
    shift: float = 0.0
    """The logarithm of what the machine may have done to every case alike."""


@dataclass(frozen=True)
class Crowd:
    """What all the cases of two runs did. Most do not change, so they show how noisy these two runs were."""

    count: int = 0
    centre: float = 0.0
    scatter: float = 0.0

    def noise_for(self, old: Timing, new: Timing, recorded: Sequence[float]) -> Noise:
        """`recorded` is the case's noise in the histories that the runs hold."""
        many = self.count >= _ENOUGH
        if old.stated and new.stated and not recorded:
            return Noise(self.scatter if many else 0.0)
        if not many:  # Among a few, real changes look like scatter.
            return Noise(
                max(*recorded or [NOISE, old.wander, new.wander], min(self.scatter, _MOST_OF_A_FEW), _LEAST_RECORDED)
            )
        # Cases differ in their noise, so one that has moved alone may be the noisiest. Under four of its own
        # standard deviations, that is as likely as a change.
        alone = min(abs(_change(old, new) - self.centre) / 4, _OF_A_LONER)
        # Past what one case is allowed, a change in all is more likely in the code that they share.
        most = _Z * math.sqrt(2) * NOISE
        return Noise(max(*recorded, self.scatter, alone), max(-most, min(self.centre, most)))


def crowd_of(pairs: Sequence[tuple[Timing, Timing]]) -> Crowd:
    changes = [change for pair in pairs if abs(change := _change(*pair)) < _NEVER_NOISE]
    return Crowd(len(changes), statistics.median(changes), _scale(changes)) if len(changes) >= _FEWEST else Crowd()


def noise_in_history(evidence: Mapping[str, Any]) -> float | None:
    """From one recorded run of this case to the next."""
    trend = evidence.get("trend")
    points = trend.get("points") if isinstance(trend, dict) else None
    values = _numbers([p.get("value") for p in points if isinstance(p, dict)]) if isinstance(points, list) else []
    changes = [math.log(after) - math.log(before) for before, after in pairwise(values)]
    return _scale(changes) if len(changes) >= _ENOUGH else None


def compare_timings(old: Timing, new: Timing, threshold: float, noise: Noise, risk: float) -> Speed:
    """The interval holds the ratio in 95% of cases, and is widened until unchanged code is failed only at `risk`."""
    spread = math.sqrt(2 * noise.scatter**2 + old.error**2 + new.error**2)
    if old == new and len(set(old.samples)) > 1:  # One measurement, given twice.
        spread, noise = 0.0, Noise(0.0)
    corrected = statistics.NormalDist().inv_cdf(1 - risk) * spread - math.log1p(threshold)
    reach = math.exp(min(max(_Z * spread, corrected), 50.0))
    down, up = reach * math.exp(max(noise.shift, 0)), reach * math.exp(max(-noise.shift, 0))
    # A neighbour that is busy through most of a run moves the quartile and not the best call. And a change that only
    # the slower calls show is not to be overlooked. So a verdict needs all three, though by less and less.
    ratio, bests, medians = new.quartile / old.quartile, new.fastest / old.fastest, new.median / old.median
    interval = min(ratio / down, bests / down**0.5, medians), max(ratio * up, bests * up**0.5, medians)
    verdict, remark = verdict_of(interval, threshold), ""
    if verdict is Verdict.INCONCLUSIVE:
        remark = f"noise between runs can move it by {max(down, up) - 1:.1%}"
        if verdict_of((ratio / down, ratio * up), threshold) is not verdict:
            remark = f"its best calls take {bests:.3f} times as long, and its usual ones {medians:.3f}"
    return Speed(verdict, ratio, interval, threshold, new.median, old.median, remark=remark)


def _change(old: Timing, new: Timing) -> float:
    return math.log(new.quartile) - math.log(old.quartile)


def _scale(changes: Sequence[float]) -> float:
    """The standard deviation of one run, from changes between two.

    It is read from the closest quarter of all pairs, so half of the cases may really have changed, which would be the
    end of a median absolute deviation.
    """
    ordered = sorted(changes)[:: math.ceil(len(changes) / _MOST_PAIRED)]
    gaps = sorted(b - a for a, b in combinations(ordered, 2))
    return gaps[len(gaps) // 4] / _QUARTILE_GAP / math.sqrt(2)


def _numbers(values: object) -> list[float]:
    return list(filter(None, map(positive, values))) if isinstance(values, list) else []
