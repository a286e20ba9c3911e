"""What a fusion case asks of its pass. This runs in a child process, which a pass may crash."""

import os
import pkgutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from opassay.checks.answer import Answer
from opassay.checks.equivalence import Judge
from opassay.checks.stability import Built, check_placement_stability
from opassay.checks.structure import check_patterns, check_structure
from opassay.data.cases import FusionCase
from opassay.data.errors import UsageError, brief
from opassay.data.model_file import Model
from opassay.data.passes import Pass
from opassay.data.plugins import entry_points
from opassay.engine.collect import Item, cases_of
from opassay.engine.graph_job import feeds_of, model_of
from opassay.engine.settings import Settings
from opassay.runners.backends import Backend
from opassay.runners.child import Child
from opassay.runners.rewrite import apply, fingerprint

# An epsilon shows only on tiny inputs, and a clamp only on large ones.
_SCALES = (1.0, 1e-3, 10.0)
# A choice that hangs on the addresses of two objects stays the same this often once in a thousand checks.
_REAPPLIED = 10


@cache
def _onnxruntime(timeout: float) -> Backend:
    return Backend("onnxruntime", timeout)


@cache
def _elsewhere() -> Child:
    """A process in which sets of strings have another order."""
    return Child(f"{__name__}:build", {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"})


def _resolved(item: Item) -> tuple[FusionCase, Any]:
    case = item.resolve()
    assert isinstance(case, FusionCase)
    return case, case.faults[item.fault] if item.fault else case.rewrite


def structure(item: Item, settings: Settings) -> Answer:
    case, rewrite = _resolved(item)
    model = model_of(case)
    (feeds,) = feeds_of(case, Model(Path(), model), settings.seed, [])
    scales = [1.0] if case.inputs else _SCALES
    backend = case.rewrite.backend if isinstance(case.rewrite, Pass) else None
    device = pkgutil.resolve_name(entry_points("opassay.backends")[backend]) if backend else None
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        judge = Judge(Path(folder), settings.seed, lambda: _onnxruntime(settings.timeout), scales, device)
        if not judge.runs(model, feeds):
            raise UsageError("The case's own model does not run. See why with `opassay check` on it.")
        unsteady = _unsteady(item, settings) if device else None
        return unsteady or check_structure(rewrite, case, model, feeds, judge)


def _unsteady(item: Item, settings: Settings) -> Answer | None:
    """A placement decides the precision of each node, so it is compared between builds even without --rebuilds."""
    try:
        here = [build(item, settings) for _ in range(1 + min(settings.repeats, _REAPPLIED))]
    except UsageError:  # The structure check says what the pass raised.
        return None
    return check_placement_stability(
        here, _elsewhere().call(f"{__name__}:build", item, settings, timeout=settings.timeout)
    )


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
