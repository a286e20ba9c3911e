"""An interval for a median that may be looked at after every sample.

An ordinary interval that is watched until it says something will say it by chance. This one holds at all sample sizes
at once. At the true median, each sample is above or below as a fair coin is. The likelihood of a coin of unknown bias
over that of the fair one is then a martingale, and by Ville's inequality it reaches 1/risk with a chance of at most
risk, however long it is watched. Nothing is assumed about the shape of the noise.
"""

import math
from bisect import bisect_left, insort


class MedianSequence:
    def __init__(self, risk: float) -> None:
        self._evidence = -math.log(risk)
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        insort(self._sorted, value)

    def __len__(self) -> int:
        return len(self._sorted)

    @property
    def median(self) -> float:
        middle = len(self) // 2
        return (self._sorted[middle] + self._sorted[~middle]) / 2

    @property
    def interval(self) -> tuple[float, float]:
        """Unbounded while there are too few samples: fewer than 11, at a risk of 1%."""
        count = len(self)
        # The fewest samples that may lie on one side of a value, if it is to be the median.
        fewest = bisect_left(range(count // 2 + 1), True, key=lambda k: _against_fair(k, count) < self._evidence)
        return (self._sorted[fewest - 1], self._sorted[-fewest]) if fewest else (-math.inf, math.inf)


def _against_fair(heads: int, tosses: int) -> float:
    """The logarithm of the likelihood ratio, with a uniform prior on the bias."""
    return math.lgamma(heads + 1) + math.lgamma(tosses - heads + 1) - math.lgamma(tosses + 2) + tosses * math.log(2)
