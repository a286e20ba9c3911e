"""What the commands that search have in common."""

from collections.abc import Callable
from typing import Any

from opassay.cli.judging import judging_options

# A short --timeout is for the search. A build that it cuts off has not hung.
_LEAST_BUILD_SECONDS = 30.0


def searching_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return judging_options(command, "Stop searching after this long, and keep the best answer so far, as Ctrl-C does")


def build_seconds(timeout: float) -> float:
    """After which a backend has hung. Most of the time is left for finding out where."""
    return max(timeout / 4, _LEAST_BUILD_SECONDS)
