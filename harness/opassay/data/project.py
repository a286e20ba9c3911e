"""A project's settings: the table `tool.opassay` of the nearest pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from opassay.data.errors import UsageError, brief


def read_project(what: str) -> tuple[Any, Path]:
    """The table as it was written, and its file. `what` names what is wanted from it."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return {}, Path.cwd() / "pyproject.toml"
    try:
        content = path.read_bytes()
        # A file that says nothing to us is not ours to find fault with.
        document = tomllib.loads(content.decode("utf-8-sig")) if b"opassay" in content else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the {what} in '{path}': {brief(error)}. Mend that file.") from None
    tools = document.get("tool", {})
    if not isinstance(tools, dict):
        raise UsageError(f"Cannot read the {what} in '{path}': `tool` is not a table. Write [tool.opassay].")
    return tools.get("opassay", {}), path
