"""Precision: is the narrow result good enough, against the result in full precision?"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opassay.checks.answer import Answer
from opassay.checks.pictures import lowest_cosines, scatter
from opassay.data.findings import Status
from opassay.oracle.budget import real
from opassay.oracle.formats import FP32, Format
from opassay.oracle.graph.types import to_tensor

MIN_COSINE = {"fp16": 0.999, "bf16": 0.99, "dlfloat16": 0.999}
# Quantising both operands of a product costs about 0.001 in e4m3, and 0.003 in e5m2.
MIN_COSINE_FP8 = 0.99
# A row this much shorter than the typical one is lost under that row's last fp16 bit, whatever its direction.
_NEGLIGIBLE = 2.0**-11


def row_cosines(actual: Tensor, truth: Tensor) -> Tensor:
    """Along the last axis that has more than one element. Rows that are negligible in both agree."""
    actual, truth = (torch.atleast_1d(x.double().squeeze()) for x in (actual, truth))
    keep = actual.isfinite() & truth.isfinite()
    rows = [torch.where(keep, x, 0.0) for x in (actual, truth)]
    lengths = [torch.linalg.vector_norm(x, dim=-1) for x in rows]
    cosines = (rows[0] * rows[1]).sum(-1) / (lengths[0] * lengths[1])
    negligible = _NEGLIGIBLE * lengths[1].square().mean().sqrt()
    return torch.where(torch.maximum(*lengths) <= negligible, 1.0, cosines.nan_to_num(0.0)).flatten()


def _rows(outputs: Mapping[str, Tensor], truths: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    rows = {}
    for name, truth in truths.items():
        actual = real(outputs[name])
        if actual.shape != truth.shape:  # Rounding changed a count, such as that of detections.
            rows[name] = {"cosine": 0.0, "nonfinite": 0, "zeros": 0.0, "scale": 1.0, "shape": list(actual.shape)}
            rows[name]["bits_lost"] = FP32.bits
        elif truth.is_floating_point() and truth.isfinite().any():
            actual = actual.double()
            both = actual.isfinite() & truth.isfinite()
            sizes = [float(torch.linalg.vector_norm(x[both])) for x in (actual, truth)]
            error = float(torch.linalg.vector_norm((actual - truth)[both]))
            cosines = row_cosines(actual, truth)
            rows[name] = {
                "bits_lost": _bits_lost(error, sizes[1]),
                "cosine": float(cosines.min()),
                "median_cosine": float(cosines.median()),
                "worst_row": int(cosines.argmin()),
                "scale": sizes[0] / sizes[1] if sizes[1] else 1.0,
                "nonfinite": int((~actual.isfinite() & truth.isfinite()).sum()),
                "zeros": float(((actual == 0) & (truth != 0)).double().mean()),
            }
    return rows


def _bits_lost(error: float, size: float) -> float:
    """Of fp32's 24. One rounding to fp16 loses 13, and one to bf16 loses 16."""
    if not error or not size:
        return FP32.bits if error else 0.0
    return min(max(math.log2(error / size / FP32.unit), 0.0), FP32.bits)


def _headroom(held: Sequence[Tensor], fmt: Format) -> float:
    """How many times the largest of these values can double before it overflows."""
    sizes = [float(x.double().abs().nan_to_num(0.0, 0.0).max()) for x in held if x.numel()]
    return math.log2(fmt.largest / max(sizes)) if any(sizes) else math.inf


def listed_overflows(overflows: Sequence[tuple[str, float]]) -> list[dict[str, Any]]:
    return [{"node": node, "reached": size} for node, size in overflows[:20]]


def check_precision(
    outputs: Mapping[str, np.ndarray],
    truths: Mapping[str, Tensor],
    fmt: Format,
    target: float,
    overflows: Sequence[tuple[str, float]] = (),
) -> Answer:
    """For a graph. `overflows` are the nodes that left the format's range, where that is known."""
    tensors = {name: to_tensor(outputs[name]) for name in truths}
    held = [truth for truth in truths.values() if truth.is_floating_point()]
    answer = judge_precision(tensors, truths, fmt=fmt, target=target, held=held, called="'{}'".format)
    if overflows and answer.status is Status.FAIL:
        answer.evidence["overflows"] = listed_overflows(overflows)
        node, size = overflows[0]
        note = f"node {node} is the first to overflow: it reaches {size:.6g}, past {fmt.largest:.5g}"
        answer.evidence["notes"].append(note)
    return answer


def judge_precision(
    outputs: Mapping[str, Tensor],
    truths: Mapping[str, Tensor],
    *,
    fmt: Format,
    target: float,
    held: Sequence[Tensor],
    called: Callable[[str], str],
) -> Answer:
    """`held` are the true values of the tensors that are stored in `fmt`. `called` names an output in a sentence."""
    rows = _rows(outputs, truths)
    evidence: dict[str, Any] = {"target": target, "outputs": rows, "notes": []}
    changed = [
        f"{count:,} of {truth.numel():,} values of {called(name)}"
        for name, truth in truths.items()
        if name not in rows and not truth.is_floating_point() and (count := int((real(outputs[name]) != truth).sum()))
    ]
    if not rows:
        if any(truth.is_floating_point() for truth in truths.values()):
            return Answer(Status.INCONCLUSIVE, "The fp32 result has no finite number. Use other inputs.", evidence)
        if changed:
            return Answer(
                Status.INCONCLUSIVE,
                f"{changed[0]} change in {fmt.name}, and integers have no cosine.",
                evidence,
            )
        return Answer(Status.PASS, f"No output changes in {fmt.name}.", evidence)
    evidence["notes"] += [f"{change} differ from fp32" for change in changed]
    # A cosine cannot see scale. Allow the output's length twice the error that the target allows its direction.
    slack = 2 * math.sqrt(2 * (1 - target))

    def good(row: dict[str, Any]) -> bool:
        return bool(not row["nonfinite"] and row["cosine"] >= target and abs(row["scale"] - 1) <= slack)

    name = min(rows, key=lambda name: (good(rows[name]), not rows[name]["nonfinite"], rows[name]["cosine"]))
    row = rows[name]
    lost, flushed = (max(each[key] for each in rows.values()) for key in ("bits_lost", "zeros"))
    headroom = _headroom(held, fmt)
    evidence |= {"output": name, "cosine": row["cosine"], "bits_lost": lost, "flushed": flushed, "headroom": headroom}
    room = f"{headroom:.1f} bits below overflow" if headroom >= 0 else f"{2**-headroom:.3g} times past overflow"
    room = f"the largest value in or out is {room}; " if math.isfinite(headroom) else ""
    evidence["notes"].append(f"{lost:.1f} of fp32's 24 bits are lost; {room}{flushed:.2%} is flushed to zero")
    if good(row):
        message = (
            f"{fmt.name} is good enough: the lowest cosine against fp32 is {row['cosine']:.6f} (target {target:g})."
        )
        return Answer(Status.PASS, message, evidence)
    if "shape" in row:
        problem = f"{called(name)} has shape {row['shape']}, and {list(truths[name].shape)} in fp32"
    elif row["nonfinite"]:
        problem = f"{called(name)} has {row['nonfinite']:,} NaN or infinite values that fp32 does not"
    elif row["cosine"] >= target:
        problem = f"{called(name)} points the right way, but is {row['scale']:.3g} times as large as in fp32"
    else:
        problem = f"the cosine of {called(name)} against fp32 falls to {row['cosine']:.4f} (target {target:g})"
        problem += f", and {row['zeros']:.0%} of it is zero" if row["zeros"] >= 0.1 else ""
    if row["cosine"] < target <= row.get("median_cosine", 0.0):
        evidence["notes"].append(f"that is row {row['worst_row']:,}; the median row scores {row['median_cosine']:.6f}")
    if "shape" not in row:
        actual, truth = real(outputs[name]).double(), truths[name]
        evidence["scatter"] = scatter(actual, truth, (actual - truth).abs_().masked_fill_(~truth.isfinite(), 0.0))
        evidence["cosines"] = lowest_cosines(row_cosines(actual, truth))
    return Answer(Status.FAIL, f"{fmt.name} is not good enough: {problem}.", evidence)
