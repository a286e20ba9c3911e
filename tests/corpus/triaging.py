"""Triage of a model without a new process each time, and how an answer is scored against a label."""

import json
import subprocess
import sys
from pathlib import Path

from opassay.engine.model_triage import Triage, triage_model
from opassay.engine.pass_triage import triage_against
from opassay.engine.request import Request, gather_inputs, load_models
from opassay.triage.clock import Clock
from opassay.triage.diagnosis import Reproducers


def triage(path, backend, out, inputs=None, against=None, clock=None, fixed=None, **options):
    """The triage findings alone. `inputs` is a file, or arrays by name."""
    model, original = load_models(Path(path), against)
    if isinstance(inputs, dict):
        iterations = [inputs]
    else:
        iterations = gather_inputs(original or model, [str(inputs)] if inputs else [], (), 0, [])
    request = Request("case", model, iterations, "opassay triage", original, **options)
    job = triage_against if original else triage_model
    findings = job(request, backend, Triage(clock or Clock(600), Reproducers(out), fixed))
    return [finding for finding in findings if finding.check == "triage"]


def run_script(out, finding):
    """The reproducer's own script, in a process that can import nothing of ours."""
    block = "import runpy, sys; sys.modules.update(opassay=None, onnx=None, torch=None); runpy.run_path(sys.argv[1])"
    script = out / finding.evidence["repro"] / "repro.py"
    return subprocess.run([sys.executable, "-c", block, script], capture_output=True, text=True, timeout=120)


def still_fails(out, finding):
    result = run_script(out, finding)
    return result.returncode == 1 and "WRONG" in result.stderr


def against_label(folder, findings, out):
    """Which parts of a corpus label the findings meet."""
    label = json.loads((folder / "case.json").read_text())
    named, passes = ({name for f in findings for name in f.evidence[key]} for key in ("nodes", "passes"))
    return {
        "nodes": bool(named & set(label["nodes"])) and len(named - set(label["nodes"])) <= 3,
        "passes": passes == set(label["pass"] or ()),
        "reproducer": bool(findings) and all(still_fails(out, finding) for finding in findings),
    }
