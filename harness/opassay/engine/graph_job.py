"""The checks of a graph case on one backend."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from opassay.data.binding import bind_inputs
from opassay.data.cases import GraphCase
from opassay.data.findings import Finding
from opassay.data.model_file import load_model
from opassay.engine.collect import Item
from opassay.engine.model_job import check_model
from opassay.engine.request import Request, gather_inputs
from opassay.engine.settings import Settings
from opassay.runners.backends import Backend
from opassay.runners.child import Child


def check_graph_case(
    item: Item, case: GraphCase, settings: Settings, backend: Backend, provider: str | None, fresh: Sequence[Child]
) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(case.model(), path)
        model = load_model(path)
        notes: list[str] = []
        if case.inputs:
            iterations = [bind_inputs(case.inputs(), model.inputs, "the case's inputs", notes)]
        else:
            iterations = gather_inputs(model, (), (), settings.seed, notes)
        request = Request(
            item.case,
            model,
            iterations,
            settings.replay(item),
            dtype=item.dtype,
            provider=provider,
            seed=settings.seed,
            notes=notes,
            repeats=settings.repeats,
            fresh=fresh,
        )
        return check_model(request, backend)
