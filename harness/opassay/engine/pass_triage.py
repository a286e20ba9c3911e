"""Which of the registered graph passes make a model wrong."""

import shlex
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from opassay.data.findings import Finding, Status
from opassay.data.passes import Passes, applied, chosen_passes
from opassay.engine.model_job import check_model
from opassay.engine.model_triage import Triage, triage_model
from opassay.engine.request import Request
from opassay.runners.backends import Backend
from opassay.runners.rewrite import fingerprint
from opassay.triage.clock import STOPS
from opassay.triage.search import fewest
from opassay.triage.wiring import name_nodes


def triage_passes(request: Request, passes: Passes, backend: Backend, triage: Triage) -> list[Finding]:
    """Applies the passes to the request's model, and triages the result against it."""
    name_nodes(request.model)
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        rewritten = replace(request, model=applied(request.model, passes, Path(folder))[0], original=request.model)
        findings = triage_model(rewritten, backend, triage, users_is_original=True)
    return _blamed(findings, rewritten, passes, backend, triage)


def triage_against(request: Request, backend: Backend, triage: Triage) -> list[Finding]:
    """If the model is what `opassay fuse` makes of the original by default, the guilty passes are named too."""
    assert request.original is not None
    findings = triage_model(request, backend, triage)
    if not any(map(_is_rewrites, findings)) or triage.clock.left <= 0:
        return findings
    passes = chosen_passes(None)
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        try:
            ours = fingerprint(applied(request.original, passes, Path(folder))[0].proto) == fingerprint(
                request.model.proto
            )
        except Exception:  # Passes that cannot take the original did not make the model.
            ours = False
    return _blamed(findings, request, passes, backend, triage) if ours else findings


def _is_rewrites(finding: Finding) -> bool:
    return finding.check == "triage" and (
        "original_nodes" in finding.evidence or finding.evidence.get("cause") == "invalid"
    )


def _blamed(
    findings: list[Finding], request: Request, passes: Passes, backend: Backend, triage: Triage
) -> list[Finding]:
    original = request.original
    assert original is not None

    @cache
    def right_without(names: frozenset[str]) -> bool:
        triage.clock.tick(f"trying without {', '.join(sorted(names))}")
        with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
            model = applied(original, [pair for pair in passes if pair[0].name not in names], Path(folder))[0]
            return check_model(replace(request, model=model, repeats=0), backend)[0].status is not Status.FAIL

    ours = [finding.evidence for finding in findings if _is_rewrites(finding)]
    names = [each.name for each, _ in passes]
    try:
        guilty = fewest(names[::-1], lambda some: right_without(frozenset(some))) if ours else []
    except STOPS as stop:
        backend.close()
        for evidence in ours:
            evidence["notes"].append(triage.clock.stopped(stop))
        return findings
    rest = [
        ":".join([each.name, *(f"{key}={value:g}" for key, value in options.items() if value != each.options[key])])
        for each, options in passes
        if each.name not in guilty
    ]
    words = ["opassay", "fuse", str(original.path), "-o", "OUT.onnx", "--passes", ",".join(rest)]
    for evidence in ours:
        evidence["passes"] = sorted(guilty, key=names.index)
        evidence["workaround"] = shlex.join(words) if rest else "use the original model, without these passes"
    return findings
