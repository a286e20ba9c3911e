"""What the commands that search have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opassay.cli.judging import Between, stacked

# A short --timeout is for the search. A build that it cuts off has not hung.
_LEAST_BUILD_SECONDS = 30.0

_OPTIONS = [
    click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write DIR/run.json."),
    click.option("--strict", is_flag=True, help="Exit with 1 if a check is inconclusive."),
    click.option(
        "--timeout",
        type=Between(0, 1e6, min_open=True),
        default=600.0,
        metavar="SECONDS",
        help="Stop searching after this long, and keep the best answer so far, as Ctrl-C does (default 600).",
    ),
    click.option(
        "--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="Seed inputs and noise (default 0)."
    ),
]


def searching_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return stacked(_OPTIONS, command)


def build_seconds(timeout: float) -> float:
    """After which a backend has hung. Most of the time is left for finding out where."""
    return max(timeout / 4, _LEAST_BUILD_SECONDS)
