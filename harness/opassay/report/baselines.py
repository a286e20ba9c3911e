"""Sets each platform's run against that platform's baseline."""

from collections.abc import Sequence

from opassay.analysis.comparison import compare_runs
from opassay.data.errors import UsageError
from opassay.data.run_file import Run
from opassay.report.digest import system_of


def against(runs: Sequence[Run], baselines: Sequence[Run]) -> list[Run]:
    """A platform with no baseline stays as it is, so all its failures count: another's excuses nothing."""
    olds = [_baseline_of(run, baselines) for run in runs]
    if baselines and not any(olds):
        ours, theirs = (", ".join(dict.fromkeys(map(_kind, side))) for side in (runs, baselines))
        raise UsageError(f"The baseline ran on {theirs}, and the run on {ours}. Give a baseline of the same platform.")
    return [compare_runs(old, run) if old else run for old, run in zip(olds, runs, strict=True)]


def _kind(run: Run) -> str:
    return f"{system_of(run.environment)} ({run.environment.get('device', 'cpu')})"


def _baseline_of(run: Run, baselines: Sequence[Run]) -> Run | None:
    def likeness(old: Run) -> list[bool]:
        return [old.environment.get(key) == run.environment.get(key) for key in ("gpu", "processor", "versions")]

    return max((old for old in baselines if _kind(old) == _kind(run)), key=likeness, default=None)
