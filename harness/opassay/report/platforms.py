"""Names the platforms of a report, and pairs each with its baseline."""

from collections.abc import Sequence
from typing import Any

from opassay.analysis.comparison import compare_runs
from opassay.data.errors import UsageError
from opassay.data.run_file import Run
from opassay.report.text import numbered

# As Docker and Jenkins name them.
_ARCHITECTURES = {"x86_64": "amd64", "AMD64": "amd64", "aarch64": "arm64"}


def system_of(environment: dict[str, Any]) -> str:
    """Such as "Linux amd64"."""
    words = str(environment.get("platform") or "unknown platform").split()
    return " ".join(_ARCHITECTURES.get(word, word) for word in words)


def names_of(runs: Sequence[Run]) -> list[str]:
    """Those that would share a name also get the first fact in which they differ."""
    names = []
    for run in runs:
        device = run.environment.get("gpu") or run.environment.get("device") or "cpu"
        names.append(system_of(run.environment) + ("" if device == "cpu" else f" {device}"))
    facts = [_facts(run.environment) for run in runs]
    full = []
    for name, own in zip(names, facts, strict=True):
        namesakes = [theirs for other, theirs in zip(names, facts, strict=True) if other == name]
        telling = [fact for fact in own if not all(fact in theirs for theirs in namesakes)]
        full.append(" ".join([name, *telling[:1]]))
    return list(numbered(full))


def _facts(environment: dict[str, Any]) -> list[str]:
    versions = environment.get("versions")
    facts = [f"{name} {version}" for name, version in versions.items()] if isinstance(versions, dict) else []
    facts += [str(environment["processor"])] if environment.get("processor") else []
    return [f"at {str(environment.get('commit', 'unknown'))[:8]}", *facts]


def against(runs: Sequence[Run], baselines: Sequence[Run], noise: float | None) -> list[Run]:
    """A platform with no baseline stays as it is, so all its failures count: another's excuses nothing."""
    olds = [_baseline_of(run, runs, baselines) for run in runs]
    if not any(olds):
        ours, theirs = (", ".join(names_of(side)) for side in (runs, baselines))
        raise UsageError(f"The baseline ran on {theirs}, and the run on {ours}. Give a baseline of the same platform.")
    return [compare_runs(old, run, noise=noise) if old else run for old, run in zip(olds, runs, strict=True)]


def _baseline_of(run: Run, runs: Sequence[Run], baselines: Sequence[Run]) -> Run | None:
    """The likest of those that no other platform has a better claim to."""
    ours = [old for old in baselines if _likeness(old, run) == max(_likeness(old, each) for each in runs) != []]
    return max(ours, key=lambda old: _likeness(old, run), default=None)


def _likeness(old: Run, new: Run) -> list[bool]:
    """Empty for another system or device. A system that one of the two did not record is no difference."""
    a, b = old.environment, new.environment
    other_system = a.get("platform") and b.get("platform") and system_of(a) != system_of(b)
    if other_system or a.get("device", "cpu") != b.get("device", "cpu"):
        return []
    return [a.get(key) == b.get(key) for key in ("platform", "gpu", "versions", "processor")]
