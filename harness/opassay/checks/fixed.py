"""Accuracy under a tolerance that the user fixed. It decides the status, and the derived verdict stands beside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opassay.checks.answer import Answer
from opassay.checks.describe import NO_POWER, describe_failure, locate, measurements
from opassay.checks.graph import check_accuracy, wrong_shape
from opassay.checks.stats import error_stats
from opassay.checks.verdict import Verdict, judge, peak_limit, powerless_output
from opassay.data.binding import Spec
from opassay.data.cases import Fixed
from opassay.data.findings import Status
from opassay.data.tolerance import Tolerance
from opassay.oracle.budget import Budget, real
from opassay.oracle.graph.types import to_tensor
from opassay.oracle.sampling import Oracle, PerOutput

LIMIT = "the fixed tolerance"


def beside(answer: Answer, derived: Answer, tolerance: Tolerance) -> Answer:
    """`answer`, which the tolerance gave, with the derived verdict in it."""
    message = answer.message
    if answer.status is Status.PASS and derived.status is Status.FAIL:
        message = f"{message.removesuffix('.')}, but the derived verdict is a failure."
    summary = {"status": derived.status.value, "message": derived.message, "score": derived.evidence.get("score")}
    note = f"{tolerance} decides; the derived verdict is {derived.status.upper()}: {derived.message}"
    notes = [note, *answer.evidence.get("notes", [])]
    evidence = answer.evidence | {"fixed": tolerance.numbers, "derived": summary, "notes": notes}
    return replace(answer, message=message, evidence=evidence)


def check_fixed(
    outputs: Mapping[str, np.ndarray],
    specs: Sequence[Spec],
    oracle: Oracle | PerOutput,
    truths: Sequence[Budget],
    tolerance: Tolerance,
) -> Answer:
    """`oracle` gives the derived verdict. `truths` are those of the model before any conversion to 16 bits."""
    derived = check_accuracy(outputs, specs, oracle)
    if problem := wrong_shape(outputs, specs, truths):
        return beside(Answer(Status.FAIL, f"{problem}.", {"fault": "shape"}), derived, tolerance)
    tensors = [real(to_tensor(outputs[spec.name])).to(b.truth.device) for spec, b in zip(specs, truths, strict=True)]
    suspects = [torch.zeros_like(y, dtype=torch.bool) for y in tensors]
    if tolerance.elementwise is None and derived.status is Status.FAIL and "worst" in derived.evidence:
        suspects = [judge(y, budget).ratio > 1 for y, budget in zip(tensors, oracle.full(), strict=True)]
    return beside(_answer(tensors, [spec.name for spec in specs], truths, tolerance, suspects), derived, tolerance)


def relative_rms(actual: Tensor, truth: Tensor) -> float:
    size = max(largest(actual), largest(truth))
    return error_stats(actual, truth).rms / size if size else 0.0


def largest(x: Tensor) -> float:
    return float(x.double().abs().nan_to_num_(0.0, 0.0).max()) if x.numel() else 0.0


def _verdict(actual: Tensor, budget: Budget, tolerance: Tolerance, suspect: Tensor) -> Verdict:
    """`suspect` are the elements beyond the derived budget."""
    # No NaN or infinity is excused, as none is in the tools that such tolerances come from.
    budget = replace(budget, format=None, may_break=None, distinct=False)
    if tolerance.rms is None:
        return judge(actual, budget, tolerance.elementwise)
    rms = relative_rms(actual, budget.truth)
    score = rms / tolerance.rms if tolerance.rms else math.inf if rms else 0.0
    usual = min(tolerance.rms * largest(budget.truth), 1e300)
    verdict = judge(actual, budget, tolerance.elementwise or Fixed(usual, 0.0))
    if tolerance.elementwise is None and verdict.fault in (None, "peak"):
        # A mean over many elements hides one that is far out. Errors of the allowed RMS do not reach this far.
        reach = peak_limit(actual.numel())
        ratio = (verdict.ratio / reach).masked_fill_(~suspect, 0.0)
        if score <= 1 and (ratio > 1).any():
            return Verdict("outlier", float(ratio.max()), {"rms": score}, verdict.bias, ratio, verdict.allowed * reach)
        verdict = replace(verdict, fault=None, score=0.0, scores={})
    fault = verdict.fault or ("rms" if score > 1 else None)
    return replace(verdict, fault=fault, score=max(verdict.score, score), scores=verdict.scores | {"rms": score})


def _answer(
    tensors: Sequence[Tensor],
    names: Sequence[str],
    truths: Sequence[Budget],
    tolerance: Tolerance,
    suspects: Sequence[Tensor],
) -> Answer:
    verdicts = [_verdict(y, b, tolerance, suspect) for y, b, suspect in zip(tensors, truths, suspects, strict=True)]
    rows = {
        name: {key: x for key, x in measurements(verdict, y, budget).items() if key not in ("resolution", "near_ties")}
        | {"relative_rms": relative_rms(y, budget.truth)}
        for name, verdict, y, budget in zip(names, verdicts, tensors, truths, strict=True)
    }
    worst = max(range(len(names)), key=lambda i: verdicts[i].score)
    name, verdict, row = names[worst], verdicts[worst], rows[names[worst]]
    evidence: dict[str, Any] = row | {"outputs": rows, "notes": []}
    if verdict.fault:
        message, found = describe_failure(verdict, tensors[worst], truths[worst], f"'{name}'", LIMIT)
        if verdict.fault == "rms":
            message = f"RMS error of '{name}' is {row['relative_rms']:.3g} of its largest magnitude, beyond {LIMIT}."
        elif verdict.fault == "outlier":
            where = locate(verdict.ratio > 1)
            message = f"The RMS of '{name}' is within {LIMIT}, but hides an error of {row['max_abs']:.3g}, {where}."
        others = [f"'{other}'" for other, v in zip(names, verdicts, strict=True) if v.fault and other != name]
        evidence["notes"] += [f"also wrong: {', '.join(others)}"] if others else []
        kept = ("fault", "wrong", "worst", "heat_map", "scatter")
        return Answer(Status.FAIL, message, evidence | {key: found[key] for key in kept} | {"output": name})
    powerful = []
    for other, budget in zip(names, truths, strict=True):
        finite = budget.truth.isfinite()
        powerful.append(_verdict(budget.truth.masked_fill(finite, 0), budget, tolerance, finite).fault is not None)
        if count := int((~finite).sum()):
            evidence["notes"].append(f"{count:,} elements of '{other}' are NaN or infinite, in the truth too")
    if (weak := powerless_output(powerful, truths)) is not None:
        return Answer(Status.INCONCLUSIVE, NO_POWER.format(output=f"'{names[weak]}'"), evidence)
    message = f"Within fixed tolerance ({verdict.score:.0%} used); largest error {row['max_abs']:.2g}."
    return Answer(Status.PASS, message, evidence)
