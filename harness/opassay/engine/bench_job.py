"""Times each entry, alone or in turn with its older self. Accuracy comes first, and nothing runs beside a timing."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opassay.analysis.comparison import changed, removed
from opassay.checks.confirmation import settled
from opassay.checks.speed import Rules, race, time_alone
from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status
from opassay.data.speed import RISK, THRESHOLD, Speed, Verdict
from opassay.engine.bench_setup import Baseline, Options, Progress, Setup
from opassay.engine.bench_side import Trouble
from opassay.engine.settings import Settings
from opassay.engine.speed_findings import noted, timed, untimed, with_baseline, with_rival
from opassay.engine.timed import Entry, ModelItem, Prepared, is_pretrained
from opassay.runners.timers import current_core

# Nothing turns on the race with a reference, so it gets less time than a gate: this, or 100 calls.
_RIVAL_SECONDS, _RIVAL_CALLS = 2.0, 100


@dataclass(frozen=True)
class _Pair:
    """An entry with its older self, and their races so far."""

    new: Entry
    old: Entry
    accuracy: Finding
    races: list[Speed] = field(default_factory=list)


@dataclass(frozen=True)
class Bench:
    setup: Setup
    settings: Settings
    options: Options

    def findings(self, progress: Progress) -> Iterator[tuple[Entry, list[Finding]]]:
        """A change waits for the end, so that one pair of fresh processes serves all the changes."""
        entries, baseline, waiting = self.setup.entries, self.setup.baseline, []
        for done, entry in enumerate(entries):
            progress(f"{done + 1}/{len(entries)} {entry.item.id}", done / len(entries))
            outcome = self._first(entry)
            if isinstance(outcome, _Pair):
                waiting.append(outcome)
            else:
                yield entry, outcome
        if baseline is None:
            return
        while waiting:
            progress("starting fresh processes", None)
            self.setup.new.restart()
            baseline.side.restart()
            pairs, waiting = waiting, []
            for done, pair in enumerate(pairs):
                progress(f"measuring {pair.new.item.id} again", done / len(pairs))
                if finding := self._raced(pair, baseline):
                    yield pair.new, [_qualified(finding, pair.accuracy)]
                else:
                    waiting.append(pair)
        present = {entry.item.id for entry in entries}
        for entry in (entry for name, entry in baseline.entries.items() if name not in present):
            yield entry, [removed(Finding(entry.item.case, entry.variant, "speed", Status.SKIP, ""))]

    def _first(self, entry: Entry) -> list[Finding] | _Pair:
        baseline, accuracy = self.setup.baseline, self.setup.judge.accuracy(entry)
        old = baseline.entries.get(entry.item.id) if baseline else None
        if accuracy.status is Status.FAIL and baseline and baseline.tree:
            accuracy = changed(baseline.side.accuracy(old) if old else None, accuracy)
        if findings := untimed(entry, accuracy):
            return findings
        if baseline and old:
            pair = _Pair(entry, old, accuracy)
            raced = self._raced(pair, baseline)
            return [_qualified(raced, accuracy)] if raced else pair
        finding = self._alone(entry)
        if baseline and is_pretrained(entry.item):
            finding = noted(finding, "a model of the suite is timed alone; its history shows a change")
        elif baseline and finding.status is Status.PASS:
            finding = noted(finding, f"added: {baseline.label} does not have it, so it is not compared", change="added")
        return [_qualified(finding, accuracy)]

    def _rules(self, entry: Entry) -> Rules:
        threshold = entry.threshold or self.options.threshold or THRESHOLD
        return Rules(threshold, self.options.max_seconds, RISK / len(self.setup.entries))

    def _timed(self, entry: Entry, prepared: Prepared, samples: Sequence[float]) -> Finding:
        efficiency = self.setup.new.ask("efficiency", statistics.median(samples), self.settings.device)
        return timed(replace(entry, threshold=entry.threshold or self.options.threshold), prepared, samples, efficiency)

    def _alone(self, entry: Entry) -> Finding:
        """Its own time is taken apart from its rival's, so that a slow one does not cool its caches."""
        side, rules = self.setup.new, self._rules(entry)
        side.core = None
        try:
            prepared = side.ask("prepare", entry.item, self.settings)
            finding = self._timed(entry, prepared, time_alone(side, rules))
        except Trouble as trouble:
            return trouble.finding(entry, "speed")
        if finding.status is not Status.PASS:
            return finding
        seconds = rules.max_seconds or max(_RIVAL_SECONDS, _RIVAL_CALLS * finding.evidence["seconds"])
        try:
            rival = side.ask("against_rival", replace(rules, max_seconds=min(seconds, self.settings.timeout / 2)))
        except Trouble as trouble:
            return noted(finding, f"what it replaces could not be timed: {trouble}")
        return with_rival(finding, *rival) if rival else finding

    def _raced(self, pair: _Pair, baseline: Baseline) -> Finding | None:
        """Runs one more race. None if the verdict needs another."""
        entry, new, old = pair.new, self.setup.new, baseline.side
        try:
            before = old.ask("prepare", pair.old.item, self.settings)
            _require_old_code(pair.old, baseline)
            prepared = new.ask("prepare", entry.item, self.settings)
            if baseline.tree and before.inputs != prepared.inputs:
                return self._unraced(entry, baseline, f"Its inputs were {before.inputs}, and are {prepared.inputs}.")
            old.core = new.core = current_core()
            pair.races.append(race(old, new, self._rules(entry)))
            if not (speed := settled(pair.races)):
                return None
            finding = self._timed(entry, prepared, speed.samples)
        except Trouble as trouble:
            if trouble.side is old:
                return self._unraced(entry, baseline, str(trouble))
            return trouble.finding(entry, "speed")
        if finding.status is not Status.PASS:
            return finding
        if speed.verdict is Verdict.SLOWER and old.accuracy(pair.old).status is Status.FAIL:
            remark = "the old code fails accuracy, so its speed gets no credit"
            speed = replace(speed, verdict=Verdict.INCONCLUSIVE, remark=remark)
        more: dict[str, Any] = {"baseline_compile_seconds": max(0.0, before.first_seconds - speed.baseline_seconds)}
        more |= {"ratios": [each.ratio for each in pair.races]} if len(pair.races) > 1 else {}
        more |= {"baseline_commit": baseline.tree.commit} if baseline.tree else {}
        return with_baseline(replace(finding, evidence=finding.evidence | more), speed, baseline.label)

    def _unraced(self, entry: Entry, baseline: Baseline, reason: str) -> Finding:
        finding = self._alone(entry)
        if finding.status is not Status.PASS:
            return finding
        message = f"No verdict against {baseline.label}, which cannot be timed beside it. {reason}"
        return noted(replace(finding, status=Status.INCONCLUSIVE, message=message), finding.message.removesuffix("."))


def _require_old_code(old: Entry, baseline: Baseline) -> None:
    if baseline.tree is None or isinstance(old.item, ModelItem):
        return
    if not baseline.side.ask("opassay.engine.old_imports:uses_old_code"):
        raise UsageError(
            f"{old.item.id} uses no code from '{baseline.tree.root}', so it would be compared with itself. "
            "Run this inside the repository that holds the kernel."
        )


def _qualified(finding: Finding, accuracy: Finding) -> Finding:
    doubted = accuracy.status is Status.INCONCLUSIVE
    return noted(finding, f"its accuracy is inconclusive: {accuracy.message}") if doubted else finding
