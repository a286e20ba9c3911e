"""What a fusion case asks of its pass. This runs in a child process, which a pass may crash."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from opassay.checks.answer import Answer
from opassay.checks.equivalence import Judge
from opassay.checks.stability import Built
from opassay.checks.structure import check_patterns, check_structure
from opassay.data.cases import FusionCase
from opassay.data.errors import UsageError, brief
from opassay.data.model_file import Model
from opassay.engine.collect import Item, cases_of
from opassay.engine.graph_job import feeds_of, model_of
from opassay.engine.settings import Settings
from opassay.runners.backends import Backend
from opassay.runners.rewrite import apply, fingerprint

# An epsilon shows only on tiny inputs, and a clamp only on large ones.
_SCALES = (1.0, 1e-3, 10.0)


@cache
def _onnxruntime(timeout: float) -> Backend:
    return Backend("onnxruntime", timeout)


def _resolved(item: Item) -> tuple[FusionCase, Any]:
    case = item.resolve()
    assert isinstance(case, FusionCase)
    return case, case.faults[item.fault] if item.fault else case.rewrite


def structure(item: Item, settings: Settings) -> Answer:
    case, rewrite = _resolved(item)
    model = model_of(case)
    (feeds,) = feeds_of(case, Model(Path(), model), settings.seed, [])
    scales = [1.0] if case.inputs else _SCALES
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        judge = Judge(Path(folder), settings.seed, lambda: _onnxruntime(settings.timeout), scales)
        if not judge.runs(model, feeds):
            raise UsageError("The case's own model does not run. See why with `opassay check` on it.")
        return check_structure(rewrite, case, model, feeds, judge)


def patterns(item: Item, settings: Settings) -> Answer:
    case, rewrite = _resolved(item)
    cases = [c for c in cases_of(item.source).values() if isinstance(c, FusionCase) and c.rewrite is case.rewrite]
    return check_patterns(rewrite, {f"{c.name} ({i + 1})": model_of(c) for i, c in enumerate(cases)})


def rewritten(item: Item, settings: Settings) -> tuple[Any, Any]:
    """The case's model, before and after."""
    case, rewrite = _resolved(item)
    model = model_of(case)
    try:
        return model, apply(rewrite, model).model
    except Exception as error:
        raise UsageError(f"The pass raised {type(error).__name__}: {brief(error)}. See its structure item.") from error


def build(item: Item, settings: Settings, usual: Built | None = None) -> Built:
    before, after = rewritten(item, settings)
    return Built(fingerprint(before), fingerprint(after))
