import pytest

from tests.scale.suite import Suite


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """One for the session, since a process imports a file of cases once."""
    pytest.importorskip("onnxruntime")
    return Suite(tmp_path_factory.mktemp("scale"))


@pytest.fixture
def suite(written, monkeypatch):
    monkeypatch.chdir(written.folder)
    for file in written.traps.iterdir():
        file.unlink()
    return written
