"""What `opassay bench` times: the items of suites, and model files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opassay.data.cases import Case, FusionCase, KernelCase
from opassay.data.errors import UsageError
from opassay.data.plugins import entry_points
from opassay.engine.collect import Item, collect, collect_models
from opassay.engine.outcomes import variant_of
from opassay.engine.request import case_name, gather_inputs, load_models
from opassay.engine.settings import Settings
from opassay.engine.timed import Entry, ModelItem, ModelOptions, is_model
from opassay.oracle.graph.narrowing import own_format
from opassay.runners.backends import backend_names, default_backend


def plan(paths: Sequence[Path], models: ModelOptions, settings: Settings, pretrained: bool = True) -> list[Entry]:
    """Without `paths`, the registered suites. `pretrained` allows the model suite."""
    sources = [path for path in paths if not is_model(path)]
    items = collect(sources, settings.full) if sources or not (paths or settings.models) else []
    items += collect_models(settings.models, paths, settings.full) if pretrained else []
    entries = [entry for item in items for entry in entries_of(item, item.resolve(), settings)]
    names: list[str] = []
    for path in filter(is_model, paths):
        names.append(name := case_name(path))
        entries.append(
            _model(path, name if names.count(name) == 1 else f"{name}_{names.count(name)}", models, settings)
        )
    return entries


def entries_of(item: Item, case: Case, settings: Settings) -> Iterator[Entry]:
    # A simulator's time says nothing of its device.
    if item.role != "runner" or (
        not isinstance(case, KernelCase) and item.runner in entry_points("opassay.simulators")
    ):
        return
    larger = case.full_models if settings.full and isinstance(case, FusionCase) else ()
    for each in (item, *(replace(item, shape=name) for name in larger)):
        yield Entry(each, variant_of(each, case, settings), getattr(case, "threshold", None))


def _model(path: Path, name: str, options: ModelOptions, settings: Settings) -> Entry:
    backend = options.backend or default_backend()
    if backend not in backend_names():
        raise UsageError(f"There is no backend '{backend}'. Choose from {', '.join(backend_names())}.")
    if backend in entry_points("opassay.simulators"):
        raise UsageError(f"{backend} is a simulator, so its time says nothing of the device. Choose another --backend.")
    model, original = load_models(path, options.against)
    iterations = gather_inputs(original or model, options.inputs, options.shapes, settings.seed, [])
    dtype = options.dtype or own_format(model).name
    against = options.against and options.against.absolute()
    item = ModelItem(path.absolute(), name, backend, options.dtype or "own", iterations, against, not options.inputs)
    return Entry(item, {"backend": backend, "device": settings.device, "dtype": dtype})
