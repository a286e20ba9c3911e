"""Converts a model to fp16 with the fewest nodes left in fp32, checks the result, and writes it if it holds."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from opassay.checks.precision import MIN_COSINE
from opassay.data.errors import NoTruth, UsageError
from opassay.data.findings import Finding, Status, exit_code
from opassay.data.model_file import Model, external_files, graphs_of, invalidity, load_model
from opassay.data.weights import WeightFile
from opassay.engine.drafts import accept, folder_beside, weights_of
from opassay.engine.model_job import check_model
from opassay.engine.request import Request
from opassay.oracle.formats import FP16, FP32
from opassay.oracle.graph.interpreter import CannotRun
from opassay.oracle.graph.narrowing import own_format
from opassay.oracle.graph.truth import require_room
from opassay.runners.backends import Backend
from opassay.triage.clock import STOPS, Clock
from opassay.triage.keeping import Keeper
from opassay.triage.trace import trace_of
from opassay.triage.wiring import inlined

# Other inputs reach larger values and worse rows. A set that is just enough for some text has failed on other text.
_HEADROOM, _MARGIN = 2.0, 2.0


def keep_fp32(
    request: Request, target: Path, backend: Backend, strict: bool, clock: Clock
) -> tuple[list[Finding], bool]:
    """Returns the findings, and whether the result was written."""
    original = request.model
    if (own := own_format(original)) is not FP32:
        raise UsageError(
            f"The model computes in {own.name}, and only an fp32 model can be converted. Give the original."
        )
    if problem := invalidity(original, unsorted=True):
        raise UsageError(f"'{original.path}' is not valid ONNX: {problem}. Export it again.")
    cosine = MIN_COSINE[FP16.name] if request.min_cosine is None else request.min_cosine
    with folder_beside(target) as folder:
        work, draft = folder / "work", folder / "result" / target.name
        work.mkdir()
        draft.parent.mkdir()
        keeper, notes = _searched(request, cosine, work, clock)
        _save(keeper.narrower.narrowed(set(keeper.wiring.names(keeper.kept))), original, draft)
        check = replace(request, model=load_model(draft), original=original, dtype=FP16.name, min_cosine=cosine)
        findings = [_annotated(f, keeper, notes) for f in check_model(check, backend, clock.progress)]
        # A backend's own fault, or a budget without power, says nothing against the choice of nodes.
        verdicts = [f for f in findings if f.check == "precision" or f.evidence.get("fault") == "invalid"]
        if written := not exit_code(verdicts, strict):
            accept(draft, target)
    return findings, written


def _searched(request: Request, cosine: float, folder: Path, clock: Clock) -> tuple[Keeper, list[str]]:
    model = inlined(request.model)
    for feeds in request.iterations:
        require_room(model, feeds)
    try:
        traces = [
            trace_of(model, feeds, partial(clock.progress, "measuring ranges", None)) for feeds in request.iterations
        ]
    except NoTruth as error:
        raise UsageError(f"{error} Export the model for inference.") from None
    except CannotRun as error:
        raise UsageError(f"{error} Give --inputs, or sizes with --shape, that suit the model.") from None
    keeper, notes = Keeper(traces, FP16, cosine, folder, clock), list(request.notes)
    try:
        keeper.search(_HEADROOM, _MARGIN)
    except STOPS as stop:
        notes.append(clock.stopped(stop))
    return keeper, notes


def _save(model: Model, original: Model, path: Path) -> None:
    """With the original's description, and its weights in a file of their own if the original's are."""
    proto, weights = model.proto, WeightFile(weights_of(path)) if external_files(original) else None
    for tensor in (tensor for graph in graphs_of(proto.graph) for tensor in graph.initializer):
        array = model.array(tensor)
        tensor.CopyFrom(
            weights.store(array, tensor.name) if weights else onnx.numpy_helper.from_array(array, tensor.name)
        )
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(proto, field, getattr(original.proto, field))
    proto.metadata_props.extend(original.proto.metadata_props)
    path.write_bytes(proto.SerializeToString())


def _annotated(finding: Finding, keeper: Keeper, notes: list[str]) -> Finding:
    if finding.check != "precision":
        return finding
    wiring, rows = keeper.wiring, []
    for i in sorted(keeper.kept):
        hazard, reason = keeper.reason(i)
        row: dict[str, Any] = {"node": wiring.nodes[i].name, "op": wiring.nodes[i].op_type, "reason": reason}
        rows.append(row | {"cause": hazard and hazard.cause, "range": list(keeper.survey.range_of(i))})
    kinds = ", ".join(f"{count} {op}" for op, count in Counter(row["op"] for row in rows).most_common())
    kept = f"{len(rows)} of {len(wiring.live)} nodes stay in fp32 ({kinds})" if rows else "No node has to stay in fp32"
    evidence = {"kept": wiring.names(keeper.kept), "reasons": rows, "trials": keeper.trials}
    evidence["notes"] = list(dict.fromkeys([*notes, *finding.evidence["notes"]]))
    whole = len(rows) == len(wiring.live) and finding.status is Status.PASS and len(rows) > 0
    status = Status.INCONCLUSIVE if whole and any("best answer" in note for note in notes) else finding.status
    return replace(finding, status=status, message=f"{kept}. {finding.message}", evidence=finding.evidence | evidence)
