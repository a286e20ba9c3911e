"""The labelled ONNX cases and the tiny exports, and a way to check one without a new process each time."""

import json
from pathlib import Path

from opassay.engine.model_job import check_model
from opassay.engine.request import Request, gather_inputs, load_models

HERE = Path(__file__).parent
CASES = sorted(path.parent for path in HERE.glob("onnx/*/case.json"))
MODELS = sorted(path.parent for path in HERE.glob("models/*/model.onnx"))
FORMATS = HERE / "formats"


def labelled_runs():
    """(folder, backend, guilty) for every pair that has a label."""
    for folder in CASES:
        label = json.loads((folder / "case.json").read_text())
        for backend in [label["backend"]] if label["guilty"] else label["backend"]:
            yield folder, backend, label["guilty"]


def check(path, backend, inputs=None, against=None, shapes=(), **options):
    """`inputs` is a file, or arrays by name."""
    model, original = load_models(Path(path), against)
    if isinstance(inputs, dict):
        iterations = [inputs]
    else:
        iterations = gather_inputs(original or model, [str(inputs)] if inputs else [], shapes, 0, [])
    return check_model(Request("case", model, iterations, "replay", original, **options), backend)


def check_folder(folder, backend, **options):
    return check(folder / "model.onnx", backend, folder / "inputs.npz", **options)
