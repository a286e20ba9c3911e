"""Which failures of a stored run triage takes up, and how its answers are filed."""

from collections.abc import Sequence
from dataclasses import replace

from opassay.data.findings import Finding, Status, blocks
from opassay.data.run_file import Run

_CHECKS = ("accuracy", "precision", "stability", "gradients", "memory")


def failures_by_replay(run: Run) -> dict[str, list[Finding]]:
    """Those that fail the gate come first. The others, such as a slow case or a dead pattern, name their own cause."""
    groups: dict[str, list[Finding]] = {}
    for finding in sorted(run.findings, key=lambda finding: not blocks(finding)):
        wrong_rewrite = finding.check == "structure" and finding.evidence.get("graph")
        if finding.status is Status.FAIL and (finding.check in _CHECKS or wrong_rewrite):
            groups.setdefault(str(finding.evidence.get("replay")), []).append(finding)
    return groups


def concluded(failures: Sequence[Finding], found: Sequence[Finding]) -> list[Finding]:
    """The triage findings among `found`, each under the case and variant of the failure that it explains."""
    answers = [finding for finding in found if finding.check == "triage"]
    filed = []
    for failure in failures:
        checks = ("accuracy", "structure") if failure.check == "structure" else (failure.check,)
        if ours := [answer for answer in answers if answer.evidence["explains"] in checks]:
            extra = {"explains": failure.check}
            filed += [replace(a, case=failure.case, variant=failure.variant, evidence=a.evidence | extra) for a in ours]
        elif "rebuild" in failure.evidence:
            message = f"Non-determinism in the build, which takes fresh processes and is not located: {failure.message}"
            evidence = {"explains": failure.check, "cause": "nondeterminism", "nodes": [], "passes": []}
            filed.append(replace(failure, check="triage", message=message, evidence=evidence))
        elif trouble := next((finding for finding in found if finding.status is Status.ERROR), None):
            filed += untriaged([failure], f"It cannot be run again. {trouble.message}", error=True)
        else:
            filed += untriaged(
                [failure], "It did not fail again: it is mended, rare, or shows only on another machine."
            )
    return filed


def untriaged(failures: Sequence[Finding], reason: str, error: bool = False) -> list[Finding]:
    status = Status.ERROR if error else Status.INCONCLUSIVE
    return [
        Finding(f.case, f.variant, "triage", status, reason, {"explains": f.check, "nodes": [], "passes": []})
        for f in failures
    ]
