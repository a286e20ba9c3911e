"""onnxruntime with faults planted inside it. The model that it is given stays right, so no comparison of graphs helps.

The environment variable PLANTED holds a JSON object from a node's name to the name of its fault.
"""

import ctypes
import json
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opassay.runners.ort import OnnxRuntime


def scaled(y, factor=1.01):
    constant = helper.make_node("Constant", [], [f"{y}/k"], value=numpy_helper.from_array(np.float32(factor)))
    return [constant, helper.make_node("Mul", [f"{y}/right", f"{y}/k"], [y])]


def rounded(y):
    narrow = helper.make_node("Cast", [f"{y}/right"], [f"{y}/k"], to=TensorProto.BFLOAT16)
    return [narrow, helper.make_node("Cast", [f"{y}/k"], [y], to=TensorProto.FLOAT)]


def transposed(y):
    return [helper.make_node("Transpose", [f"{y}/right"], [y])]


EDITS = {"scaled": scaled, "rounded": rounded, "transposed": transposed, "glitch": scaled}


def plant(model, faults):
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if edit := EDITS.get(faults.get(node.name or node.output[0])):
            y, node.output[0] = node.output[0], f"{node.output[0]}/right"
            nodes += edit(y)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def set_faults(faults):
    """For a child process that is already running."""
    os.environ["PLANTED"] = json.dumps(faults)


class Planted(OnnxRuntime):
    def __init__(self, build):
        faults = json.loads(os.environ["PLANTED"])
        model = onnx.load(build.model, load_external_data=False)
        self.faults = {faults.get(node.name or node.output[0]) for node in model.graph.node} - {None}
        if "dynamic" in self.faults:
            free = any(not dim.dim_value for x in model.graph.input for dim in x.type.tensor_type.shape.dim)
            faults = {name: "scaled" for name in faults if free}
        if "crash" in self.faults:
            ctypes.string_at(0)
        if "hang" in self.faults:
            time.sleep(600)
        self.right = OnnxRuntime(build) if "glitch" in self.faults else None
        if not self.faults:
            super().__init__(build)
            return
        # Beside the model, where its weights are.
        folder = build.model.parent if any(t.external_data for t in model.graph.initializer) else None
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=folder) as file:
            onnx.save(plant(model, faults), file.name)
            super().__init__(replace(build, model=Path(file.name)))

    def run(self, feeds):
        return self.right.run(feeds) if self.right and GLITCHES.random() > 0.3 else super().run(feeds)


GLITCHES = random.Random(0)


def register(folder):
    """Makes the backend `planted` known to any process that has `folder` on its path."""
    info = Path(folder) / "planted-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[opassay.backends]\nplanted = {__name__}:Planted\n")
