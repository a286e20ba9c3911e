"""Which of the registered graph passes make a model wrong."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opassay.data.findings import Finding, Status
from opassay.data.model_file import Model, external_files, load_model
from opassay.data.passes import Pass, chosen_passes
from opassay.engine.fuse_job import opened
from opassay.engine.model_job import check_model
from opassay.engine.model_triage import Triage, triage_model
from opassay.engine.request import Request
from opassay.runners.backends import Backend
from opassay.runners.rewrite import fingerprint
from opassay.triage.clock import STOPS
from opassay.triage.search import fewest
from opassay.triage.wiring import name_nodes

Passes = Sequence[tuple[Pass, dict[str, Any]]]


def triage_passes(request: Request, passes: Passes, backend: Backend, triage: Triage) -> list[Finding]:
    """Applies the passes to the request's model, and triages the result against it."""
    name_nodes(request.model)
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        rewritten = replace(request, model=_applied(request.model, passes, Path(folder)), original=request.model)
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
            ours = fingerprint(_applied(request.original, passes, Path(folder)).proto) == fingerprint(
                request.model.proto
            )
        except Exception:  # Passes that cannot take the original did not make the model.
            ours = False
    return _blamed(findings, request, passes, backend, triage) if ours else findings


def _applied(original: Model, passes: Passes, folder: Path) -> Model:
    model = opened(original)
    if not any([each.run(model, **options).fired for each, options in passes]):  # noqa: C419
        model = opened(original)
    ir.save(
        model, folder / "fused.onnx", format="protobuf", external_data="weights" if external_files(original) else None
    )
    return load_model(folder / "fused.onnx")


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
            model = _applied(original, [pair for pair in passes if pair[0].name not in names], Path(folder))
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
