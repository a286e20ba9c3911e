"""Fused graphs against unfused ones on both backends, and the time that fusing takes."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks import timing
from benchmarks.commands import timed
from benchmarks.rows import Row
from opassay.data.passes import chosen_passes
from opassay.runners.ort import OnnxRuntime
from opassay.runners.protocol import Build
from opassay.runners.timers import keep_freed_memory
from opassay.runners.torch_graph import TorchGraph
from opassay_fusions import glu, rope
from opassay_suites.glu_fusion import fuse_gpt_oss, fuse_swish
from opassay_suites.rope_fusion import fuse_rope_flux, fuse_rope_gpt_oss, fuse_rope_llama
from tests.corpus.fusions import HERE

NODES = 10_000
GRAPHS = {
    "RoPE, Llama": fuse_rope_llama.full_models["llama3_8b"],
    "RoPE, GPT-OSS": fuse_rope_gpt_oss.full_models["gpt_oss_20b"],
    "RoPE, FLUX": fuse_rope_flux.full_models["flux1"],
    "SwiGLU, one tensor": fuse_swish.full_models["flux2_klein"],
    "SwiGLU, two tensors": fuse_swish.full_models["llama3_8b"],
    "GLU, GPT-OSS": fuse_gpt_oss.full_models["gpt_oss_20b"],
}


def speedups(model, folder):
    paths = {name: Path(folder) / f"{name}.onnx" for name in ("unfused", "fused")}
    onnx.save(model, paths["unfused"])
    onnx.save(result := rope(glu(model)), paths["fused"])
    assert result != model
    shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input}
    feeds = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for backend, runner in (("onnxruntime", OnnxRuntime), ("torch", TorchGraph)):
        contenders = {name: partial(runner(Build(path, "fp32", None)).run, feeds) for name, path in paths.items()}
        yield backend, timing.ratio(timing.interleaved(contenders, "cpu", 15), "unfused", "fused")


def stacked(nodes):
    """Copies of a real export, each fed by the one before it, up to this many nodes."""
    block = onnx.load(HERE / "models/flux2/model.onnx")
    whole = onnx.ModelProto.FromString(block.SerializeToString())
    shared = {x.name for x in block.graph.input} | {tensor.name for tensor in block.graph.initializer}
    result = block.graph.output[0].name
    for copy in range(-(-nodes // len(block.graph.node)) - 1):
        names = {name: name for name in shared} | {"hidden_states": result, "": ""}
        for node in block.graph.node:
            added = whole.graph.node.add(op_type=node.op_type, name=f"{node.name}@{copy}", attribute=node.attribute)
            added.input.extend(names.get(name, f"{name}@{copy}") for name in node.input)
            added.output.extend(f"{name}@{copy}" for name in node.output)
        result = f"{block.graph.output[0].name}@{copy}"
    whole.graph.output[0].name = result
    return whole


def seconds_to_fuse(model):
    """From the model in memory to the fused one, with the default passes."""
    started = time.perf_counter()
    opened = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    fired = sum(each.run(opened, **options).fired.total() for each, options in chosen_passes(None))
    ir.to_proto(opened)
    assert fired > len(model.graph.node) / 40
    return time.perf_counter() - started


def measure():
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        for name, build in GRAPHS.items():
            found = dict(speedups(build(), folder))
            measured = ", ".join(f"{ratio:.2f}x on {backend}" for backend, ratio in found.items())
            yield Row(f"Fused against unfused: {name}", "none", measured, True, details=found)
    models = [stacked(NODES * times // 2) for times in (1, 2, 4)]
    rounds = [list(map(seconds_to_fuse, models)) for _ in range(3)]
    times = {len(m.graph.node): statistics.median(t) for m, t in zip(models, zip(*rounds, strict=True), strict=True)}
    (few, short), (_, middle), (many, long) = times.items()
    yield Row(
        f"Fusing {len(models[1].graph.node):,} nodes", "under 10 s", f"{middle:.1f} s", middle < 10, details=times
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(models[1], path := Path(folder) / "large.onnx")
        target = path.with_name("fused.onnx")
        whole = timed("fuse", path, "-o", target, "--inputs", HERE / "models/flux2/inputs.npz")
        yield Row("The same by `opassay fuse`, with its check", "written", f"{whole:.1f} s", target.exists())
    growth = (long / many) / (short / few)
    yield Row(f"Time per node, {many:,} nodes over {few:,}", "about 1, under 1.5", f"{growth:.2f}", growth < 1.5)
