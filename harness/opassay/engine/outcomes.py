"""Turns the answers about an item into findings."""

from dataclasses import replace

from opassay.checks.answer import Answer
from opassay.data.cases import Case, KernelCase
from opassay.data.findings import Finding, Status
from opassay.engine.collect import Item
from opassay.engine.settings import Settings

# Enough to outlast the loss of a machine or two, and few enough for an item that takes down whatever runs it.
TRIES = 3


def variant_of(item: Item, case: Case | None, settings: Settings) -> dict[str, str]:
    if isinstance(case, KernelCase):
        variant = {"candidate": item.runner, "backend": "torch"}
    elif item.role == "runner":
        variant = {"backend": item.runner}
    else:
        return {"pass": item.runner} | ({"scope": "patterns"} if item.role == "patterns" else {})
    variant |= {"device": settings.device, "dtype": item.dtype}
    return variant | ({"graph" if item.fused else "shape": item.shape} if item.shape else {})


def findings_of(item: Item, settings: Settings, variant: dict[str, str], answers: dict[str, Answer]) -> list[Finding]:
    findings = []
    for check, answer in answers.items():
        evidence = answer.evidence | {"seed": settings.seed}
        if answer.status in (Status.FAIL, Status.ERROR) or check == "planted":
            evidence["replay"] = settings.replay(item)
        findings.append(Finding(item.case, variant, check, answer.status, answer.message, evidence))
    return findings


def unchecked(item: Item, case: Case, settings: Settings, answer: Answer) -> list[Finding]:
    """What stands for an item whose checks did not get to their end."""
    first = {"runner": "accuracy", "planted": "planted"}.get(item.role, "structure")
    return findings_of(item, settings, variant_of(item, case, settings), {first: answer})


def retried(findings: list[Finding], retries: int) -> list[Finding]:
    """A retry is never silent: what killed the process may be the case's own hunger for memory."""
    if not retries:
        return findings
    return [replace(f, evidence=f.evidence | {"retries": f.evidence.get("retries", 0) + retries}) for f in findings]
