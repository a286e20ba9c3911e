"""Runs the items of a suite. Kernels and backends each run in a child process."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

from opassay.checks.answer import Answer
from opassay.checks.stability import check_rebuilds
from opassay.data.cases import Case, GraphCase, KernelCase
from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status
from opassay.engine.collect import Item
from opassay.engine.gpu import provider_of, require_gpu
from opassay.engine.graph_job import check_graph_case
from opassay.engine.settings import Settings
from opassay.runners import triton_interpreter
from opassay.runners.backends import Backend, NotInstalled
from opassay.runners.child import Breakdown, Child
from opassay.runners.protocol import Refusal

if TYPE_CHECKING:
    from opassay.engine.case_job import Report

_JOB = "opassay.engine.case_job"


class SuiteRun(ExitStack):
    """Keeps the child processes from one item to the next."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self._backends: dict[str, Backend] = {}
        self._lacking = require_gpu(settings) if settings.device == "cuda" else {}
        switch = triton_interpreter.SWITCH
        self._environment = {switch: os.environ.get(switch, "1")} if settings.device == "cpu" else {}

    @cached_property
    def _worker(self) -> Child:
        return self.enter_context(closing(Child(f"{_JOB}:check", self._environment)))

    @cached_property
    def _fresh(self) -> list[Child]:
        """One process for each rebuild, with empty compiler caches and a hash order of its own."""
        seeds = ({"PYTHONHASHSEED": str((self.settings.seed + i + 1) % 2**32)} for i in range(self.settings.rebuilds))
        return [self.enter_context(closing(Child(f"{_JOB}:build", self._environment | s, cold=True))) for s in seeds]

    def check(self, item: Item, case: Case | None = None) -> list[Finding]:
        """`case` spares this process the import of the item's module."""
        case = case or item.resolve()
        try:
            if isinstance(case, GraphCase):
                return self._check_graph(item, case)
            return [self._check_planted(item, case)] if item.planted else self._check_kernel(item, case)
        except (UsageError, Refusal) as error:
            status = Status.SKIP if isinstance(error, NotInstalled) else Status.ERROR
            return [
                Finding(item.case, self._variant(item, isinstance(case, GraphCase)), "accuracy", status, str(error))
            ]

    def _variant(self, item: Item, graph: bool = False, interpreted: bool = False) -> dict[str, str]:
        variant = {"backend": item.runner} if graph else {"candidate": item.runner, "backend": "torch"}
        variant |= {"device": "interpreter" if interpreted else self.settings.device, "dtype": item.dtype}
        return variant | ({"shape": item.shape} if item.shape else {})

    def _check_graph(self, item: Item, case: GraphCase) -> list[Finding]:
        if item.runner in self._lacking:
            raise NotInstalled(self._lacking[item.runner])
        if item.runner not in self._backends:
            self._backends[item.runner] = self.enter_context(closing(Backend(item.runner, self.settings.timeout)))
        backend = self._backends[item.runner]
        backend.require()
        provider = None if self.settings.device == "cpu" else provider_of(item.runner)
        return check_graph_case(item, case, self.settings, backend, provider, self._fresh)

    def _ask(self, child: Child, function: str, item: Item, *args: Any) -> Any:
        return child.call(f"{_JOB}:{function}", item, self.settings, *args, timeout=self.settings.timeout)

    def _check_kernel(self, item: Item, case: KernelCase) -> list[Finding]:
        try:
            report: Report = self._ask(self._worker, "check", item)
            answers, interpreted = report.answers, report.interpreted
        except Breakdown as error:
            status = Status.ERROR if error.kind == "exception" else Status.FAIL
            answers = {"accuracy": Answer(status, f"The case {error}.", {"fault": error.kind, "log": error.log})}
            interpreted = False
        else:
            failed = any(answer.status is Status.FAIL for answer in answers.values())
            if self.settings.rebuilds and not failed and "memory" in answers:
                answers["stability"] = self._rebuilt(item, answers.get("stability"), case.deterministic)
            if report.layouts:
                answers["memory"] = self._fenced(item, report.layouts) or answers["memory"]
        # A stray write may have damaged the process, and an error on a GPU outlives the call that made it.
        faults = {answer.evidence.get("fault") for answer in answers.values() if answer.status is Status.FAIL}
        if "write_out_of_bounds" in faults or ("exception" in faults and self.settings.device != "cpu"):
            self._worker.close()
        variant, findings = self._variant(item, interpreted=interpreted), []
        for check, answer in answers.items():
            evidence = answer.evidence | {"seed": self.settings.seed}
            if answer.status in (Status.FAIL, Status.ERROR):
                evidence["replay"] = self.settings.replay(item)
            findings.append(Finding(item.case, variant, check, answer.status, answer.message, evidence))
        return findings

    def _fenced(self, item: Item, layouts: list[dict[str, object]]) -> Answer | None:
        for i, side in product(range(len(layouts)), ("after", "before")):
            try:
                self._ask(self._worker, "fence", item, i, side)
            except Breakdown as error:
                place = "past the end" if side == "after" else "before the start"
                message = f"The candidate reads or writes {place} of a tensor: with nothing mapped there, it {error}."
                return Answer(Status.FAIL, message, layouts[i] | {"fault": "read_out_of_bounds", "log": error.log})
        return None

    def _rebuilt(self, item: Item, repeats: Answer | None, bitwise: bool) -> Answer:
        builds = [partial(self._ask, child, "build", item) for child in (self._worker, *self._fresh)]
        return check_rebuilds(builds, repeats, bitwise)

    def _check_planted(self, item: Item, case: KernelCase) -> Finding:
        """A case has caught its fault as soon as any one of its items would fail."""

        def finding(status: Status, message: str, device: str, **evidence: Any) -> Finding:
            evidence |= {"seed": self.settings.seed, "replay": self.settings.replay(item)}
            return Finding(item.case, self._variant(item) | {"device": device}, "planted", status, message, evidence)

        tried = list(product(case.makers(full=False), case.dtypes))
        for shape, dtype in tried:
            findings = self._check_kernel(replace(item, dtype=dtype, shape=shape, planted=False), case)
            first, device = findings[0], findings[0].variant["device"]
            raises = first.evidence.get("fault") == "exception" and first.evidence.get("regime") == "given"
            if raises or first.status is Status.ERROR:
                return finding(Status.ERROR, f"A planted fault must run. Mend it: {first.message}", device)
            if caught := next((f for f in findings if f.status is Status.FAIL), None):
                message = f"Caught by {caught.check} in {dtype}: {caught.message}"
                return finding(Status.PASS, message, device, caught_by=caught.check, dtype=dtype)
            if first.status is Status.SKIP:
                return finding(Status.SKIP, first.message, device)
        message = "The planted fault passes every check in every dtype and shape. Give inputs on which it shows."
        return finding(Status.FAIL, message, device, fault="missed")
