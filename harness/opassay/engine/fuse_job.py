"""Applies passes to a model file, checks the result against the original, and writes it if it holds."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status, exit_code
from opassay.data.model_file import Model, external_files, invalidity, load_model
from opassay.data.passes import Account, Pass, opened
from opassay.engine.drafts import accept, folder_beside, weights_of
from opassay.engine.model_job import check_model
from opassay.engine.request import Request
from opassay.oracle.graph.interpreter import UnknownOperator
from opassay.oracle.graph.node import domain_of
from opassay.oracle.graph.truth import Progress
from opassay.runners.backends import Backend, default_backend

# Distinct reasons that are shown. run.json has every refusal.
_SHOWN = 20


def fuse(
    request: Request,
    passes: Sequence[tuple[Pass, dict[str, Any]]],
    target: Path,
    backend: Backend,
    strict: bool,
    progress: Progress,
) -> tuple[list[Finding], bool]:
    """`request` is for the original. Returns the findings, and whether the result was written."""
    original = request.model
    if problem := invalidity(original, unsorted=True):
        raise UsageError(f"'{original.path}' is not valid ONNX: {problem}. Export it again.")
    model, findings = opened(original), []
    devices: dict[str, None] = {}
    for each, options in passes:
        progress(f"applying {each.name}", None)
        started = time.perf_counter()
        account = each.run(model, **options)
        seconds = time.perf_counter() - started
        more = (
            each.summarise(model, {name: x.shape for name, x in request.iterations[0].items()})
            if each.summarise
            else {}
        )
        findings.append(_finding(request.case, each.name, account, {"seconds": seconds, **more}))
        if each.backend and account.fired:
            devices[each.backend] = None
        if each.backend and "placement" in more and all(entry["device"] == "cpu" for entry in more["placement"]):
            devices.pop(each.backend, None)  # All that was placed has been taken back.
    if not any(finding.evidence["fired"] for finding in findings):
        model = opened(original)  # A pass may tidy a model in which it then finds nothing.
    with folder_beside(target) as folder:
        draft = folder / target.name
        weights = weights_of(draft).name if external_files(original) else None
        ir.save(model, draft, format="protobuf", external_data=weights)
        result = replace(request, model=load_model(draft), original=original)
        findings += _all_checked(result, backend, list(devices), progress)
        if written := not exit_code(findings, strict):
            accept(draft, target)
    return findings, written


def _finding(case: str, name: str, account: Account, more: Mapping[str, Any]) -> Finding:
    count, refused = account.fired.total(), len(account.refused)
    patterns = "; ".join(
        f"{times} {pattern}" if len(account.fired) > 1 else pattern for pattern, times in account.fired.items()
    )
    message = f"Fired {'once' if count == 1 else f'{count} times'} ({patterns})" if count else "Did not fire"
    message += f", and refused {refused} near miss{'es' * (refused > 1)}." if refused else "."
    nodes = defaultdict(list)
    for entry in account.refused:
        nodes[entry["reason"]].append(entry["node"])
    notes = [
        f"not at '{first}'{f' and {len(rest)} more' if rest else ''}: {reason}"
        for reason, (first, *rest) in nodes.items()
    ]
    notes[_SHOWN:] = [f"{len(notes) - _SHOWN} more reasons are in run.json (--out)"] * (len(notes) > _SHOWN)
    evidence = {"pass": name, "fired": count, "patterns": dict(account.fired), "refused": account.refused}
    evidence |= {**more, "notes": [*more.get("notes", []), *notes]}
    return Finding(case, {"pass": name}, "structure", Status.PASS, message, evidence)


def _all_checked(request: Request, backend: Backend, devices: Sequence[str], progress: Progress) -> list[Finding]:
    """A placed model is judged twice: by what it means, at the model's own precision, and on its device."""
    with ExitStack() as stack:

        def started(name: str) -> Backend:
            return backend if name == backend.name else stack.enter_context(closing(Backend(name, backend.timeout)))

        plain, *others = map(started, [default_backend() if backend.name in devices else backend.name, *devices])
        findings = [_checked(request, plain, progress)]
        # No other backend stands in for these. On the original they would apply the same passes, faults and all.
        for device in others if findings[0].evidence.get("fault") != "invalid" else ():
            accuracy, *precision = check_model(request, device, progress)
            accuracy.evidence["notes"] += [finding.message for finding in precision]
            findings.append(accuracy)
    return findings


def _checked(request: Request, backend: Backend, progress: Progress) -> Finding:
    """Only accuracy: whether 16 bits are good enough for the model is not a question about the passes."""
    assert request.original is not None
    if problem := invalidity(request.model):
        message = f"The result is not valid ONNX: {problem}."
        return Finding(
            request.case, {}, "accuracy", Status.FAIL, message, {"fault": "invalid", "replay": request.replay}
        )
    try:
        found, excuse = _on(backend, request, progress)
        if excuse and backend.name != "torch":
            with closing(Backend("torch", backend.timeout)) as other:
                (found, again), first = _on(other, request, progress), excuse
            found.evidence["notes"].append(first)
            excuse = again
    except UnknownOperator as error:
        problem = str(error).partition(". ")[0]
        raise UsageError(
            f"{problem}. The result cannot be checked, and was not written. Fuse the model as it was exported."
        ) from None
    if excuse:
        return replace(found, status=Status.INCONCLUSIVE, message=excuse)
    before, after = (_opset(model) for model in (request.original, request.model))
    if found.status is Status.ERROR and before != after:
        found.evidence["notes"].append(f"a pass raised the opset from {before} to {after}; leave it out with --passes")
    return found


def _on(backend: Backend, request: Request, progress: Progress) -> tuple[Finding, str | None]:
    """With the reason why a failure is not the passes', if the backend fails on the original too."""
    assert request.original is not None
    found = check_model(request, backend, progress)[0]
    if found.status in (Status.FAIL, Status.ERROR):
        alone = check_model(replace(request, model=request.original, original=None), backend, progress)[0]
        if alone.status in (Status.FAIL, Status.ERROR):
            return found, f"{backend.name} cannot judge, since on the original: {alone.message}"
    return found, None


def _opset(model: Model) -> int:
    return max((entry.version for entry in model.proto.opset_import if not domain_of(entry)), default=0)
