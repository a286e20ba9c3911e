import json
import math
from pathlib import Path

import pytest

from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status, exit_code
from opassay.data.run_file import Run, read_run, write_run

SAMPLE = Path(__file__).parent / "samples/run-format-1.json"


def finding(status, **evidence):
    return Finding("case", {"dtype": "fp16"}, "accuracy", Status(status), "A sentence.", evidence)


def test_the_stored_sample_opens_whole(tmp_path):
    run = read_run(SAMPLE)
    assert [(f.check, f.status) for f in run.findings] == [("accuracy", "pass"), ("precision", "fail")]
    assert json.loads(write_run(run, tmp_path).read_text()) == json.loads(SAMPLE.read_text())


def test_json_is_strict(tmp_path):
    path = write_run(Run({}, [finding("fail", worst={"got": math.nan, "range": (-math.inf, 1.5)})]), tmp_path)
    document = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert document["findings"][0]["evidence"]["worst"] == {"got": "nan", "range": ["-inf", 1.5]}


def test_a_failed_write_leaves_the_old_run(tmp_path, monkeypatch):
    write_run(Run({}, [finding("pass")]), tmp_path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        write_run(Run({}, [finding("fail")]), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]
    assert read_run(tmp_path).findings[0].status == "pass"


@pytest.mark.parametrize(("text", "remedy"), [('{"format": 99}', "Upgrade"), ("[", "--out")])
def test_unreadable_runs(tmp_path, text, remedy):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=remedy):
        read_run(tmp_path)


@pytest.mark.parametrize(
    ("statuses", "usual", "strict"),
    [
        ("pass skip", 0, 0),
        ("pass inconclusive", 0, 1),
        ("error fail", 1, 1),
        ("pass error", 2, 2),
        ("skip", 2, 2),
        ("", 2, 2),
    ],
)
def test_exit_codes(statuses, usual, strict):
    findings = [finding(status) for status in statuses.split()]
    assert (exit_code(findings, strict=False), exit_code(findings, strict=True)) == (usual, strict)
