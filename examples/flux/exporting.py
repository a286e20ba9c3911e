"""Exports one stage to ONNX, once for each set of weights and shapes."""

import gc
import hashlib
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from opassay.data.model_file import KEEP_FP32
from opassay.runners.exporting import export

from . import families
from .families import Stage
from .source import Source

Feeds = Mapping[str, np.ndarray]
_LIBRARIES = ("torch", "diffusers", "transformers", "onnxscript", "onnx")


def cached_path(source: Source, stage: Stage, feeds: Feeds, cache: Path) -> Path:
    """It changes with all that an export depends on. A file goes by its size and time, since it may be 10 GB."""
    files = [file for file in sorted((source.folder / stage.name).iterdir()) if file.is_file()]
    facts = (
        [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files],
        [(name, x.shape, x.dtype.name) for name, x in feeds.items()],
        [metadata.version(name) for name in _LIBRARIES],
        [Path(file).read_bytes() for file in (__file__, families.__file__)],
    )
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    return cache / source.name / f"{stage.name}-{key}" / f"{stage.name}.onnx"


def export_stage(source: Source, stage: Stage, feeds: Feeds, path: Path) -> None:
    """The torch module lives only as long as this call, so no two are in memory together."""
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent.parent) as scratch:
        (draft := Path(scratch, "whole", path.name)).parent.mkdir()
        arguments = [torch.from_numpy(x) for x in feeds.values()]
        export(module_of(source, stage, list(feeds)), arguments, draft, list(feeds), output_names=list(stage.outputs))
        gc.collect()
        model = onnx.load(draft, load_external_data=False)
        keep_sinusoids_in_fp32(model.graph, {"timestep", "guidance"})
        draft.write_bytes(model.SerializeToString())
        path.parent.mkdir(exist_ok=True)
        for file in sorted(draft.parent.iterdir(), key=draft.__eq__):  # The graph comes last, and so means "whole".
            file.replace(path.with_name(file.name))


def module_of(source: Source, stage: Stage, names: list[str]) -> nn.Module:
    model = source.load(stage)
    if stage.name == "transformer":
        model.pos_embed = _Tables(model.pos_embed.axes_dim, model.pos_embed.theta)
        for block in (*model.transformer_blocks, *model.single_transformer_blocks):
            block.register_forward_hook(lambda _block, _inputs, outputs: _clipped(outputs))
    return _Positional(model, stage, names).eval()


class _Positional(nn.Module):
    def __init__(self, model: nn.Module, stage: Stage, names: list[str]) -> None:
        super().__init__()
        self.model, self._compute, self._names = model, stage.compute, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._compute(self.model, dict(zip(self._names, inputs, strict=True))))


class _Tables(nn.Module):
    """RoPE's tables in fp32, as diffusers computes them on a device without float64, which many runtimes lack."""

    def __init__(self, widths: list[int], theta: float) -> None:
        super().__init__()
        self._widths, self._theta = widths, theta

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        from diffusers.models.embeddings import get_1d_rotary_pos_embed

        axes = [
            get_1d_rotary_pos_embed(width, ids.float()[:, i], self._theta, use_real=True, freqs_dtype=torch.float32)
            for i, width in enumerate(self._widths)
        ]
        return torch.cat([cos for cos, _ in axes], -1), torch.cat([sin for _, sin in axes], -1)


def _clipped(outputs: Any) -> Any:
    """This does nothing in fp32. Conversion clamps a constant to its range, so in fp16 it clips at 65,504."""
    largest = torch.finfo(torch.float32).max
    return outputs.clamp(-largest, largest) if isinstance(outputs, Tensor) else tuple(map(_clipped, outputs))


def keep_sinusoids_in_fp32(graph: onnx.GraphProto, inputs: set[str]) -> None:
    """Marks the sines and cosines of these inputs, and all that leads to them. diffusers keeps them in fp32 too.

    A timestep's angles reach 1,000 and the guidance's 3,500. `rope-tables-fp32` leaves them alone, as no RoPE's.
    """
    reached, wanted = set(inputs), set[str]()
    for node in graph.node:
        if reached.intersection(node.input):
            (wanted if node.op_type in ("Cos", "Sin") else reached).update(node.output)
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            node.metadata_props.add(key=KEEP_FP32, value="sinusoid")
            wanted.update(node.input)
