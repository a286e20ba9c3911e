"""Whether the truth is true: against torch in float64, and against ONNX's own node tests."""

import warnings

import numpy as np
from onnx.reference import ReferenceEvaluator

from benchmarks.rows import Row
from tests.corpus import graphs, node_tests


def reference_agrees(model, feeds, expected, rtol, atol):
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            outputs = ReferenceEvaluator(model.proto).run(None, feeds)
        return node_tests.mismatch(list(map(np.asarray, outputs)), expected, rtol, atol) is None
    except Exception:
        return False


def measure():
    gaps = {folder.name: graphs.gap_to_expected(folder) for folder in graphs.MODELS}
    error, allowed = max(gaps.values(), key=lambda pair: pair[0] / pair[1])
    yield Row(
        "Truth against torch in float64",
        "within the fp32 rounding of the exported constants",
        f"largest difference {max(gap for gap, _ in gaps.values()):.1e}; {error / allowed:.0%} of the bound",
        error <= allowed,
        details={name: {"difference": gap, "rounding of constants": limit} for name, (gap, limit) in gaps.items()},
    )
    cases = {name: case for name, *case in node_tests.numeric_cases()}
    failing = [name for name, case in cases.items() if node_tests.disagreement(*case)]
    share = 1 - len(failing) / len(cases)
    reasons = {name: node_tests.reason_for(name) for name in failing}
    yield Row(
        "ONNX node tests with numeric tensors",
        "95%, each exception explained",
        f"{len(cases) - len(failing):,} of {len(cases):,} ({share:.1%})",
        share >= 0.95 and all(reasons.values()),
        f"onnx.reference {sum(reference_agrees(*case) for case in cases.values()):,}",
        reasons,
    )
