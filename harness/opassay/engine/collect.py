"""Finds cases, and expands each into items: one per candidate or backend, dtype and shape."""

import importlib
import importlib.util
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product, starmap
from pathlib import Path
from types import ModuleType

from opassay.data.cases import DECLARED, Case, GraphCase
from opassay.data.errors import UsageError, brief
from opassay.data.plugins import entry_points
from opassay.runners.backends import backend_names


@dataclass(frozen=True)
class Item:
    """An address that another process can resolve."""

    source: str
    """A module's import path, or its file."""
    position: int
    """Among the cases of that module."""
    case: str
    runner: str
    """A kernel case's candidate, or a graph case's backend."""
    dtype: str
    shape: str = ""
    """The name of a kernel case's inputs, where it has one."""
    planted: bool = False
    """Whether `runner` is one of the case's faults. It may be caught in any dtype and shape."""

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.case, self.runner, "planted" if self.planted else self.dtype, self.shape]))

    def resolve(self) -> Case:
        return cases_of(self.source)[self.position][1]


class Expander:
    """Turns modules into items. A case that several modules hold is taken once, and no two share a name."""

    def __init__(self, full: bool) -> None:
        self._full = full
        self._seen: dict[int, Case] = {}
        self._names: Counter[str] = Counter()

    def items(self, source: str, cases: Sequence[tuple[str, Case]]) -> Iterator[Item]:
        for position, (name, case) in enumerate(cases):
            if id(case) in self._seen:
                continue
            self._seen[id(case)] = case
            self._names[name] += 1
            item = partial(Item, source, position, name if self._names[name] == 1 else f"{name}_{self._names[name]}")
            if isinstance(case, GraphCase):
                yield from starmap(item, product(backend_names(), case.dtypes))
            else:
                yield from starmap(item, product(case.candidates, case.dtypes, case.makers(self._full)))
                yield from (item(fault, "any", planted=True) for fault in case.faults)


def collect(paths: Sequence[Path], full: bool = False) -> list[Item]:
    """The cases in these files and folders, or in the registered suites if there are none."""
    expander = Expander(full)
    sources = _files(paths) if paths else _registered()
    return [item for source in sources for item in expander.items(source, cases_of(source))]


@cache
def cases_of(source: str) -> list[tuple[str, Case]]:
    return cases_in(load(source))


def cases_in(module: ModuleType) -> list[tuple[str, Case]]:
    """Every case that a module declares or holds, with its name."""
    namespace = vars(module)
    bound = {id(case): name for name, case in namespace.items()}
    held = [case for case in namespace.values() if isinstance(case, Case)]
    cases = {id(case): case for case in (*namespace.get(DECLARED, []), *held)}
    return [(bound.get(key, case.name) if case.name == "lambda" else case.name, case) for key, case in cases.items()]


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
                # Importing runs a file, so only those that mention opassay are touched.
                if not hidden and re.search(rb"^\s*(import|from) opassay\b", file.read_bytes(), re.MULTILINE):
                    yield str(file.resolve())
        elif not path.exists():
            raise UsageError(f"'{path}' does not exist. Give a Python file with cases, or a folder of them.")
        elif path.suffix != ".py":
            raise UsageError(f"'{path}' is not a Python file. For a model, use `opassay check {path}`.")
        else:
            yield str(path.resolve())


@cache
def load(source: str) -> ModuleType:
    try:
        return _import_file(Path(source)) if Path(source).is_absolute() else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"Cannot import '{source}': {type(error).__name__}: {brief(error)}. Mend it and run again."
        ) from error


def _import_file(file: Path) -> ModuleType:
    """As pytest does: the file can import its neighbours, and the package that it is in."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    name = ".".join(parts)
    found = importlib.util.find_spec(name) if all(part.isidentifier() for part in parts) else None
    if found and found.origin == str(file):
        return importlib.import_module(name)
    # Its name is taken by another module, or is no identifier.
    name = "opassay_cases" + re.sub(r"\W", "_", str(file))
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
