"""Findings and runs for the tests of reports."""

import base64
import io
from pathlib import Path

from PIL import Image

from opassay.data.findings import Finding, Status
from opassay.data.run_file import Run

SAMPLE = Path(__file__).parent / "samples/run.json"
FORMATS = ("html", "markdown", "junit", "jenkins", "csv")
COMMIT, OLD_COMMIT = "c0ffee" + "1" * 34, "decade" + "2" * 34
HOSTILE = [
    "<script>window.hit = 1</script>",
    '"><img src=x onerror="window.hit = 1">',
    "a|b\\|c",
    "`a` ``` b",
    "@octocat #12 :tada: www.example.com https://example.com $x$",
    "=HYPERLINK(A1)",
    "**a** _b_ ~c~ [d](e) ![f](g) &amp; ]]> <!--",
    "bell\a null\0 escape\x1b[2J\r\nline\u202e \ud800 \uffff",
    "🔥 👩‍🔬 {{ 7 * 7 }} $\\frac$",
]


def finding(case="bert", status="pass", message="A sentence.", check="accuracy", variant=None, **evidence):
    return Finding(case, {"backend": "ort"} if variant is None else variant, check, Status(status), message, evidence)


def timed(case, new, old=100.0, batch=1, status="pass", **evidence):
    """`new` and `old` are rates; None was not measured."""
    times = {"seconds": new and batch / new, "baseline_seconds": old and batch / old}
    times = {key: value for key, value in times.items() if value}
    return finding(case, status, check="speed", variant={}, batch=batch, **times, **evidence)


def run(*findings, **environment):
    usual = {"commit": COMMIT, "device": "cpu", "platform": "Linux x86_64", "processor": "EPYC"}
    return Run(usual | environment, list(findings))


def png(colour="red", size=(8, 4), form="PNG", **options):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), form, **options)
    return base64.b64encode(file.getvalue()).decode()


def hostile_run(text):
    """`text` stands wherever a user's words can."""
    variant = {"backend": text, "dtype": text, "candidate": text}
    node = {"name": text, "node": text, "op": text, "inputs": [text], "outputs": [text], "guilty": True, "max_abs": 1.0}
    step = {"index": 1, "after": text, "by": text, "ratio": 2.0}
    trend = {"points": [{"commit": text, "time": text, "value": value} for value in (1.0, 2.0)], "changes": [step]}
    words = {"notes": [text], "replay": text, "log": text, "workaround": text, "fault": text}
    words |= {"images": [{"label": text, "png": png()}, {"label": text, "png": text}], "caption": text}
    return run(
        finding(text, "fail", text, variant=variant, **words),
        finding(text, "fail", text, "triage", variant, nodes=[text], subgraph=[node], repro=text, explains="accuracy"),
        finding(text, "fail", text, text, variant, known={"state": "failing", "reason": text}),
        finding(text, "pass", text),
        timed(text, 50, status="fail", verdict="slower", ratio=2.0, interval=[1.9, 2.1], trend=trend),
        **dict.fromkeys(("commit", "baseline_commit", "title", "build", "event", "platform", "aborted"), text),
    )
