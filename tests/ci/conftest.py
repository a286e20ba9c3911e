import os
import sys

import pytest


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a Python program first on the PATH, under the name of a command."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def put(name, source):
        (folder / f"{name}.source").write_text(source)
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "$0.source" "$@"\n')
        (folder / name).chmod(0o755)

    return put
