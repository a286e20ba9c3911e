import itertools

import pytest

from opassay.data.run_file import write_run


@pytest.fixture
def stored(tmp_path):
    """Writes a run, and returns its folder."""
    numbers = itertools.count()

    def store(run):
        (folder := tmp_path / f"run{next(numbers)}").mkdir()
        return write_run(run, folder).parent

    return store


@pytest.fixture
def report(cli, stored, tmp_path):
    """Returns the text that `opassay report` writes for these runs."""

    def write(form, *runs, baseline=(), options=()):
        baselines = [word for old in baseline for word in ("--baseline", stored(old))]
        result = cli("report", *map(stored, runs), "--format", form, "-o", tmp_path / "report", *baselines, *options)
        assert result.exit_code == 0, result.output
        return (tmp_path / "report").read_bytes().decode()

    return write
