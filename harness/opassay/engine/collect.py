"""Finds cases, and expands each into items: one per candidate or backend, dtype and shape."""

import pkgutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, starmap
from pathlib import Path
from types import ModuleType
from typing import Literal

from opassay.data.cases import DECLARED, Case, FusionCase, GraphCase, imports_opassay, name_of
from opassay.data.errors import UsageError
from opassay.data.model_cases import ModelCase, chosen_models
from opassay.data.plugins import entry_points
from opassay.engine.importing import load
from opassay.runners.backends import backend_names

Key = tuple[str, tuple[str, ...], int]
"""A case's name, its candidates, and how many cases before it have the same. Its position may vary with hash order."""


@dataclass(frozen=True)
class Item:
    """An address that another process can resolve."""

    source: str
    """A module's import path, or its file."""
    key: Key
    """Which of that module's cases."""
    case: str
    runner: str
    """A kernel case's candidate, or a graph case's backend."""
    dtype: str
    shape: str = ""
    """The name of a kernel case's inputs, where it has one."""
    role: Literal["runner", "planted", "structure", "patterns"] = "runner"
    """For "planted", `runner` is one of the case's faults. For the last two it is a fusion case's pass."""
    fault: str = ""
    """The fault that stands in for a fusion case's pass."""
    model: ModelCase | None = None
    """A model's case is plain text and numbers, so it travels with the item."""

    @property
    def fused(self) -> bool:
        return self.model is not None and self.shape == "fused"

    @property
    def id(self) -> str:
        variant = self.role if self.role != "runner" else "" if self.dtype == "own" else self.dtype
        return "-".join(filter(None, [self.case, self.runner, variant, self.shape]))

    def resolve(self) -> Case:
        if (case := self.model or cases_of(self.source).get(self.key)) is None:
            raise UsageError(f"'{self.source}' has other cases in a new process. Declare them the same way every time.")
        return case


class Expander:
    """Turns modules into items. A case that several modules hold is taken once, and no two share a name."""

    def __init__(self, full: bool) -> None:
        self._full = full
        self._seen: dict[int, Case] = {}
        self._names: Counter[str] = Counter()

    def items(self, source: str, cases: Mapping[Key, Case]) -> Iterator[Item]:
        for key, case in cases.items():
            name = key[0]
            if id(case) in self._seen:
                continue
            self._seen[id(case)] = case
            self._names[name] += 1
            item = partial(Item, source, key, name if self._names[name] == 1 else f"{name}_{self._names[name]}")
            if isinstance(case, GraphCase):
                yield from starmap(item, product(backend_names(), case.dtypes))
                continue
            if isinstance(case, ModelCase):
                continue
            if isinstance(case, FusionCase):
                first = next(c for c in cases.values() if isinstance(c, FusionCase) and c.rewrite is case.rewrite)
                yield from fusion_items(
                    item(name_of(case.rewrite), "any"), case, case.rewrite if case is first else None
                )
            else:
                yield from starmap(item, product(case.candidates, case.dtypes, case.makers(self._full)))
            yield from (item(fault, "any", role="planted") for fault in case.faults)


def fusion_items(item: Item, case: FusionCase, rewrite: object) -> Iterator[Item]:
    """The patterns of `rewrite`, if it has any, are checked once for all the cases of a file."""
    from opassay.runners.rewrite import patterns_of

    yield replace(item, role="structure")
    if patterns_of(rewrite):
        yield replace(item, role="patterns")
    for backend, dtype in product(case.backends, case.dtypes):
        yield replace(item, runner=backend, dtype=dtype, role="runner")


def collect(paths: Sequence[Path], full: bool = False) -> list[Item]:
    """The cases in these files and folders, or in the registered suites if there are none."""
    expander = Expander(full)
    sources = _files(paths) if paths else _registered()
    return [item for source in sources for item in expander.items(source, cases_of(source))]


def collect_models(names: Sequence[str], paths: Sequence[Path], full: bool) -> list[Item]:
    """Those of `--model`. With neither it nor a PATH, the project's, and with `full` the registered ones too."""
    items = []
    for case in chosen_models(names, not paths, full):
        if unknown := set(case.backends) - entry_points("opassay.backends").keys():
            choice = ", ".join(backend_names())
            raise UsageError(
                f"The model '{case.name}' has the unknown backend '{unknown.pop()}'. Choose from {choice}."
            )
        key = case.name, (repr(replace(case, base=Path())),), 0
        forms = ("",) if case.passes == () else ("", "fused")
        for dtype, form, backend in product(
            dict.fromkeys(case.dtypes), forms, dict.fromkeys(case.backends or backend_names())
        ):
            items.append(Item(ModelCase.__module__, key, case.name, backend, dtype, form, model=case))
    return items


def collect_run(paths: Sequence[Path], full: bool, models: Sequence[str]) -> list[Item]:
    """All that `opassay run` takes. To name a model is to leave out the built-in cases."""
    items = collect_models(models, paths, full)
    cases = collect(paths, full) if paths or not models else []
    if both := {item.case for item in items} & {item.case for item in cases}:
        raise UsageError(f"A model and a case are both called {both.pop()}. Rename one.")
    return [*cases, *items]


def cases_of(source: str) -> dict[Key, Case]:
    return cases_in(load(source))


def cases_in(module: ModuleType) -> dict[Key, Case]:
    """Every case that a module declares or holds."""
    namespace = vars(module)
    bound = {id(case): name for name, case in namespace.items()}
    held = [case for case in namespace.values() if isinstance(case, Case)]
    cases = {id(case): case for case in (*namespace.get(DECLARED, []), *held)}
    keyed: dict[Key, Case] = {}
    for identity, case in cases.items():
        name = bound.get(identity, case.name) if case.name == "lambda" else case.name
        runners = tuple(getattr(case, "candidates", ()))
        keyed[name, runners, sum(key[:2] == (name, runners) for key in keyed)] = case
    return keyed


def _registered() -> Iterator[str]:
    for name in entry_points("opassay.suites").values():
        yield name
        modules = pkgutil.walk_packages(getattr(load(name), "__path__", []), f"{name}.")
        yield from (found.name for found in modules if "._" not in found.name)


def _files(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        if path.is_dir():
            for file in sorted(path.rglob("*.py")):
                parts = file.relative_to(path).parts
                hidden = any(part.startswith(".") or part == "site-packages" for part in parts)
                if not hidden and imports_opassay(file.read_bytes()):
                    yield str(file.resolve())
        elif not path.exists():
            raise UsageError(f"'{path}' does not exist. Give a Python file with cases, or a folder of them.")
        elif path.suffix != ".py":
            raise UsageError(f"'{path}' is not a Python file. For a model, use `opassay check {path}`.")
        else:
            yield str(path.resolve())
