"""Triage of a torch program. Its export is a model like any other; a compiled build has no nodes to cut."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from opassay.data.findings import Finding, Status
from opassay.engine.model_triage import Triage, triage_model
from opassay.engine.program_job import ProgramJob
from opassay.runners.backends import Backend
from opassay.triage.diagnosis import Diagnosis
from opassay.triage.reproducer import as_npz
from opassay.triage.specimen import Cause

_HONEST = "Honest rounding: the error is within the derived budget, and only the fixed tolerance rejects it."
_WRONG_EXPORT = (
    "Wrong export: the exported graph is not the function that eager torch computes. No node is named, since none "
    "is run wrongly. Look for code that acts otherwise during export, or check the submodules one by one."
)
_CAST = "The loss comes from casting the weights and inputs, and not from any node. Keep more of the module in fp32."
_NO_GRAPH = {
    "export": "torch.onnx.export gave no graph that could be searched.",
    "compile": "A compiled build has no nodes that triage could cut. To shrink it, run the program with torch's "
    "minifier: TORCHDYNAMO_REPRO_AFTER=aot TORCHDYNAMO_REPRO_LEVEL=4.",
}


def triage_program(job: ProgramJob, backend: Backend | None, triage: Triage) -> list[Finding]:
    """The findings of `check`, and then those of triage."""
    checked = [finding for build in job.request.builds for finding in job.findings(build)]
    failures = [finding for finding in checked if finding.status is Status.FAIL]
    located: list[Finding] = []
    if backend and job.exported and any(map(_may_be_located, failures)):
        located = [finding for finding in triage_model(job.exported, backend, triage) if finding.check == "triage"]
    return [*checked, *(answer for failure in failures for answer in _explained(failure, located, job, triage))]


def _is_honest(failure: Finding) -> bool:
    evidence = failure.evidence
    return "derived" in evidence and evidence["derived"]["status"] != Status.FAIL and "worst" in evidence


def _may_be_located(failure: Finding) -> bool:
    of_export = failure.variant["candidate"] == "export"
    return of_export and failure.evidence.get("blame") != "export" and not _is_honest(failure)


def _explained(failure: Finding, located: Sequence[Finding], job: ProgramJob, triage: Triage) -> list[Finding]:
    build = failure.variant["candidate"]
    if _may_be_located(failure) and (ours := [f for f in located if f.evidence["explains"] == failure.check]):
        return [replace(finding, variant=failure.variant) for finding in ours]
    if _is_honest(failure):
        cause = Cause("tolerance", _HONEST)
    elif failure.evidence.get("blame") == "export":
        cause = Cause("export", _WRONG_EXPORT if "worst" in failure.evidence else f"Wrong export: {failure.message}")
    elif build == "compile" and failure.check == "precision":
        cause = Cause("unknown", "The nodes that lose precision are found in the export. Triage with --only export.")
    elif build == "compile" or job.exported is None:
        cause = Cause("unknown", _NO_GRAPH[build])
    else:
        cause = Cause("unknown", _CAST if failure.check == "precision" else "No part of the export fails by itself.")
    diagnosis = Diagnosis(failure.check, "", cause)
    if cause.name == "export" and job.exported:
        with triage.reproducers.folder(failure.case, diagnosis) as (draft, final):
            shutil.copytree(job.exported.model.path.parent, draft, dirs_exist_ok=True)
            (draft / "inputs.npz").write_bytes(as_npz(job.truth.iterations[0]))
        diagnosis.notes.append(f"the export and its inputs are in {final}")
    answer = diagnosis.answer()
    return [replace(failure, check="triage", message=answer.message, evidence=answer.evidence)]
