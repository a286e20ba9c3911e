"""Times an entry with pytest-benchmark's fixture, and so in pytest's own process."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status
from opassay.data.pytest_benchmark import OURS
from opassay.engine.bench_side import Side
from opassay.engine.settings import Settings
from opassay.engine.speed_findings import timed, untimed
from opassay.engine.timed import Entry
from opassay.engine.timing_job import efficiency
from opassay.engine.workloads import workload_of
from opassay.runners.protocol import Refusal
from opassay.runners.timers import keep_freed_memory

# pytest-benchmark cannot choose the number itself for a function that needs a reset between calls.
_ROUNDS_WITH_RESET = 100
# The fixture's own statistics say these.
_THEIRS = ("seconds", "samples", "rounds", "rate", "batch")


class FixtureRun(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._judge = self.enter_context(closing(Side(settings)))
        machine = self._judge.require("machine", settings) | {"device": settings.device}
        self._environment = {key: machine[key] for key in ("device", "gpu", "threads") if key in machine}
        keep_freed_memory()

    def time(self, entry: Entry, benchmark: Any) -> list[Finding]:
        if findings := untimed(entry, self._judge.accuracy(entry)):
            return findings
        try:
            with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
                return [self._timed(entry, benchmark, Path(folder))]
        except (UsageError, Refusal) as error:
            return [Finding(entry.item.case, entry.variant, "speed", Status.ERROR, str(error))]

    def _timed(self, entry: Entry, benchmark: Any, folder: Path) -> Finding:
        workload = workload_of(entry.item, self._settings, folder)
        function, reset = workload.timer.function, workload.timer.reset

        def waited() -> None:
            function()
            torch.cuda.synchronize()

        call = waited if self._settings.device == "cuda" else function
        benchmark.group = benchmark.group or entry.item.case
        ours: dict[str, Any] = {"case": entry.item.case, "variant": entry.variant, "environment": self._environment}
        benchmark.extra_info[OURS] = ours
        if reset:
            benchmark.pedantic(call, setup=reset, rounds=_ROUNDS_WITH_RESET, warmup_rounds=1)
        else:
            benchmark(call)
        if benchmark.stats is None:
            return Finding(entry.item.case, entry.variant, "speed", Status.SKIP, "pytest-benchmark is disabled.")
        stats = benchmark.stats.stats
        figures, impossibility = efficiency(stats.median, self._settings.device, workload)
        finding = timed(entry, workload.prepared, stats.data, (figures | {"timer": "pytest-benchmark"}, impossibility))
        ours["evidence"] = {key: value for key, value in finding.evidence.items() if key not in _THEIRS}
        ours |= {"error": impossibility} if impossibility else {}
        return finding
