"""Finds backends and suites through entry points."""

import tomllib
from importlib import metadata
from pathlib import Path


def entry_points(group: str) -> dict[str, str]:
    """Import paths by name. A checkout that is not installed has the same tables in its `pyproject.toml`."""
    found = {entry.name: entry.value for entry in metadata.entry_points(group=group)}
    project = Path(__file__).parents[3] / "pyproject.toml"
    if Path(__file__).parents[2].name == "harness" and project.is_file():
        found |= tomllib.loads(project.read_text(encoding="utf-8"))["project"]["entry-points"].get(group, {})
    return found
