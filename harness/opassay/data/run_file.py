"""`run.json`: the findings of one run, and the environment that produced them."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from opassay.data.errors import UsageError, brief
from opassay.data.files import write_atomically
from opassay.data.findings import Finding, Status

FORMAT = 1
NAME = "run.json"


@dataclass(frozen=True)
class Run:
    environment: dict[str, Any]
    findings: Sequence[Finding]


def prepare_folder(folder: Path) -> None:
    """Find out that the result cannot be saved before the work is done, not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("permission denied")
    except OSError as error:
        raise _unwritable(folder, error) from None


def write_run(run: Run, folder: Path) -> Path:
    document = {"format": FORMAT, "environment": run.environment, "findings": list(map(asdict, run.findings))}
    text = json.dumps(_strict(document), indent=1, allow_nan=False) + "\n"
    write_atomically(folder / NAME, text, "Give --out a writable folder.")
    return folder / NAME


def read_run(path: Path) -> Run:
    """Read a run from its file, or from the folder that holds it."""
    path = path / NAME if path.is_dir() else path
    known = [field.name for field in fields(Finding)]
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        if version <= FORMAT:
            rows = [{key: row[key] for key in known} for row in document["findings"]]
            findings = [replace(Finding(**row), status=Status(row["status"])) for row in rows]
            return Run(document["environment"], findings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"'{path}' is not a readable run ({brief(error)}). Give a folder that was written with --out."
        ) from None
    raise UsageError(f"'{path}' has format {version}, and this opassay reads up to {FORMAT}. Upgrade opassay.")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are stored as the strings that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write to '{path}': {error.strerror or error}. Give --out a writable folder.")
