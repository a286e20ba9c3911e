"""The tolerances that a user may fix on the command line, in place of the derived budget."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from opassay.data.cases import Fixed


@dataclass(frozen=True)
class Tolerance:
    """Every part that is given must hold."""

    elementwise: Fixed | None = None
    rms: float | None = None
    """For an output's RMS error, over the largest magnitude in it or in its truth."""

    @property
    def numbers(self) -> dict[str, float]:
        numbers = asdict(self.elementwise) if self.elementwise else {}
        return {name: float(x) for name, x in (numbers | {"rms_tol": self.rms}).items() if x is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', '-')}={x:g}" for name, x in self.numbers.items())


def tolerance_of(options: Mapping[str, Any]) -> Tolerance | None:
    """From a command's options. `--tolerance` stands in for whichever of `--atol` and `--rtol` is not given."""
    atol, rtol = (options.get("tolerance") if options.get(key) is None else options[key] for key in ("atol", "rtol"))
    elementwise = None if atol is None and rtol is None else Fixed(atol or 0.0, rtol or 0.0)
    rms = options.get("rms_tol")
    return None if elementwise is None and rms is None else Tolerance(elementwise, rms)
