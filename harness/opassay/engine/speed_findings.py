"""Turns times into findings, for `opassay bench` and for pytest-benchmark alike."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opassay.data.findings import Finding, Status
from opassay.data.speed import Speed, Verdict, compared, duration, thinned
from opassay.engine.timed import Entry, Prepared


def untimed(entry: Entry, accuracy: Finding) -> list[Finding] | None:
    """None if the case has earned its timing. A failure is filed under accuracy, where known failures are listed."""
    if accuracy.status in (Status.PASS, Status.INCONCLUSIVE):
        return None
    speed = Finding(entry.item.case, entry.variant, "speed", accuracy.status, accuracy.message, accuracy.evidence)
    if accuracy.status is not Status.FAIL:
        return [speed]
    message = "Not timed: a case that fails accuracy gets no speed credit."
    return [accuracy, replace(speed, status=Status.SKIP, message=message, evidence={})]


def timed(
    entry: Entry, prepared: Prepared, samples: Sequence[float], efficiency: tuple[dict[str, Any], str | None]
) -> Finding:
    seconds, (figures, impossibility) = statistics.median(samples), efficiency
    if impossibility:  # Its time is kept from whatever would compare or record it.
        return Finding(entry.item.case, entry.variant, "speed", Status.ERROR, impossibility, {"fault": "impossible"})
    evidence = {
        "seconds": seconds,
        "samples": thinned(samples),
        "rounds": len(samples),
        "inputs": prepared.inputs,
        "batch": prepared.batch,
        "rate": prepared.batch / seconds,
        "compile_seconds": max(0.0, prepared.first_seconds - seconds),
        **figures,
        **({"threshold": entry.threshold} if entry.threshold else {}),
    }
    return Finding(entry.item.case, entry.variant, "speed", Status.PASS, f"{_summary(evidence)}.", evidence)


def _summary(evidence: dict[str, Any]) -> str:
    parts = [
        f"{duration(evidence['seconds'])} a call",
        f"{evidence['rate']:,.1f}/s",
        f"{evidence['gb_per_s']:.3g} GB/s",
    ]
    parts += [f"{evidence['tflops']:.3g} TFLOP/s"] if "tflops" in evidence else []
    parts += [f"{evidence['roofline_share']:.0%} of the roofline", f"{evidence['peak_memory'] / 1e6:,.1f} MB at peak"]
    return ", ".join([*parts, f"{duration(evidence['compile_seconds'])} to compile"])


def noted(finding: Finding, note: str, **more: Any) -> Finding:
    return replace(finding, evidence=finding.evidence | more | {"notes": [*finding.evidence.get("notes", []), note]})


def with_rival(finding: Finding, rival: str, speed: Speed) -> Finding:
    """This is no gate: a kernel may well lose to its reference on one shape, and always have done."""
    speedup = {
        "over": rival,
        "verdict": str(speed.verdict),
        "ratio": speed.ratio,
        "interval": list(speed.interval),
        "seconds": speed.baseline_seconds,
    }
    return noted(finding, speed.sentence("the reference" if rival == "reference" else rival), speedup=speedup)


def with_baseline(finding: Finding, speed: Speed, label: str) -> Finding:
    evidence = finding.evidence | compared(speed, label) | {"interleaved": True}
    evidence |= {"seconds": speed.seconds, "rate": evidence["batch"] / speed.seconds}
    evidence |= {"change": "new"} if speed.verdict is Verdict.SLOWER else {}
    judged = replace(finding, status=speed.verdict.status, message=speed.sentence(label), evidence=evidence)
    return noted(judged, finding.message.removesuffix("."))
