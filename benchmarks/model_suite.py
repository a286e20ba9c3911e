"""Each model of the suite on onnxruntime in fp32, with one layer's weights off by 1%."""

import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks.rows import Row
from opassay.data.model_file import external_files, load_model
from opassay.engine.collect import collect_models
from opassay.engine.model_job import check_model
from opassay.engine.pretrained import pretrained
from opassay.engine.settings import Settings
from opassay.runners.backends import Backend


def with_weights_off(model, folder):
    """Those of the middle layer that has any."""
    proto = onnx.load(model.path, load_external_data=False)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer if len(tensor.dims) > 1}
    layers = [n for n in proto.graph.node if n.op_type in ("MatMul", "Gemm", "Conv") and n.input[1] in stored]
    node = layers[len(layers) // 2]
    tensor = stored[node.input[1]]
    tensor.CopyFrom(onnx.numpy_helper.from_array(model.array(tensor) * np.float32(1.01), tensor.name))
    for file in external_files(model):
        shutil.copyfile(file, folder / file.name)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return load_model(folder / "model.onnx"), node.name


def measure():
    items = [item for item in collect_models(["all"], (), True) if item.id == f"{item.case}-onnxruntime-fp32"]
    found = {}
    with closing(Backend("onnxruntime", 600)) as backend:
        for item in items:
            model = pretrained(item.model, Settings())
            request = model.request(item)
            (right,) = check_model(request, backend, shared=model.memo)
            with tempfile.TemporaryDirectory() as folder:
                wrong, node = with_weights_off(model.model, Path(folder))
                (planted,) = check_model(
                    replace(request, model=wrong, original=model.model), backend, shared=model.memo
                )
            found[item.case] = {"right": right.status, "planted": planted.status, "node": node}
            found[item.case] |= {"budget used": right.evidence["score"], "planted score": planted.evidence["score"]}
    passed, caught = (
        sum(row[key] == status for row in found.values()) for key, status in (("right", "pass"), ("planted", "fail"))
    )
    yield Row(
        "The model suite in fp32, and again with one layer's weights off by 1%",
        "all pass, then all fail",
        f"{passed} of {len(found)} pass, using at most {max(row['budget used'] for row in found.values()):.0%} of the "
        f"budget; {caught} are caught, at {min(row['planted score'] for row in found.values()):.0f} times it or more",
        passed == caught == len(found),
        details=found,
    )
