"""Made-up runs of any size, with every kind of finding and evidence that a report draws."""

import random
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from opassay.data.findings import Finding, Status
from opassay.data.run_file import Run, read_run

# The output of run, check, triage and bench, and one speed finding made by `timed`.
SAMPLE = Path(__file__).parents[1] / "tests/report/samples/run.json"


def timed(case: str, rng: random.Random, ratio: float = 1.0) -> Finding:
    seconds, moved = rng.uniform(1e-4, 1e-2), rng.randrange(10**5, 10**7)
    verdict = "slower" if ratio > 1.05 else "faster" if ratio < 0.95 else "same"
    flops = int(seconds * rng.uniform(1e9, 4e10))
    points = [
        {"commit": f"{i:040x}"[::-1], "time": f"2026-{i // 28 + 1:02}-{i % 28 + 1:02}T02:00:00+00:00"}
        | {"value": seconds * rng.gauss(1, 0.01) / (ratio if i < 40 else 1)}
        for i in range(60)
    ]
    step = {"index": 40, "after": points[39]["commit"], "by": points[40]["commit"], "ratio": ratio}
    evidence = {
        **{"seconds": seconds, "batch": 4, "rate": 4 / seconds, "bytes": moved, "flops": flops, "peak_memory": moved},
        **{"gb_per_s": moved / seconds / 1e9, "tflops": flops / seconds / 1e12, "roofline_share": rng.random()},
        **{"verdict": verdict, "ratio": ratio, "interval": [ratio - 0.015, ratio + 0.015], "threshold": 0.03},
        **{"baseline_seconds": seconds / ratio, "roofline": {"gb_per_s": 100.0, "tflops": 0.1}},
        "trend": {"points": points, "changes": [] if verdict == "same" else [step], "drift": None},
    }
    status = Status.FAIL if verdict == "slower" else Status.PASS
    message = f"{verdict.capitalize()}: {ratio:.3f} times as long as the baseline."
    return Finding(case, {"backend": "torch", "device": "cpu", "dtype": "fp16"}, "speed", status, message, evidence)


def synthetic_run(count: int, failing: float, per_case: int = 25) -> Run:
    """`failing` is the share of findings that fail. One in 25 is a speed finding."""
    rng, sample = random.Random(0), read_run(SAMPLE)
    checks = [f for f in sample.findings if f.check not in ("speed", "triage")]
    fails, passes = ([f for f in checks if f.status is status] for status in (Status.FAIL, Status.PASS))
    causes = [f for f in sample.findings if f.check == "triage"]
    variants = list(
        islice(product(range(99), ("torch", "onnxruntime", "openvino"), ("fp32", "fp16", "bf16")), per_case)
    )
    findings: list[Finding] = []
    while (i := len(findings)) < count:
        case, fail = f"model_family_{i // per_case:05}", rng.random() < failing
        shape, backend, dtype = variants[i % per_case]
        variant = {"backend": backend, "device": "cpu", "dtype": dtype, "shape": f"shape{shape}"}
        if i % 25 == 24:
            findings.append(timed(case, rng, rng.uniform(1.1, 1.3) if fail else rng.uniform(0.99, 1.01)))
            continue
        findings.append(replace(rng.choice(fails if fail else passes), case=case, variant=variant))
        if fail and rng.random() < 0.2:
            cause = rng.choice(causes)
            evidence = cause.evidence | {"explains": findings[-1].check}
            findings.append(replace(cause, case=case, variant=variant, evidence=evidence))
    return Run(sample.environment, findings[:count])
