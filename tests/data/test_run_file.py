import json
import math
import re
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_byte_order_mark_and_crlf_read_the_same(tmp_path, encoding, newline):
    (tmp_path / "run.json").write_text(SAMPLE.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
    assert read_run(tmp_path) == read_run(SAMPLE)


def test_a_run_cut_at_any_byte_is_called_truncated(tmp_path):
    braces = Finding("}}}", {}, "accuracy", Status.PASS, "Naïve }}} ✅", {"score": -1.5e-3, "on": True})
    text = write_run(Run({}, [braces]), tmp_path).read_text()
    data = json.dumps(json.loads(text), ensure_ascii=False).encode("utf-8-sig")
    for size in range(len(data)):
        (tmp_path / "run.json").write_bytes(data[:size])
        with pytest.raises(UsageError, match="is truncated"):
            read_run(tmp_path)


def document(**changes):
    row = {"case": "c", "variant": {}, "check": "accuracy", "status": "pass", "message": "m"} | changes
    return json.dumps({"format": 1, "environment": {}, "findings": [row]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2, "findings": "of another kind"}', "newer format 2.*Upgrade"),
        (document()[:-9], "truncated"),
        ("[", "--out"),
        ("[" * 100_000, "not JSON"),
        ("<html>404</html>", "not JSON"),
        ('{"format": 1,, "findings": []}', "not JSON"),
        ("[]", "no format"),
        ('{"format": true}', "no format"),
        ('{"format": 1, "environment": null, "findings": []}', "'environment' is missing"),
        (document(status="green"), "in finding 1, 'green'"),
        (document(variant=[]), "in finding 1, 'variant'"),
        (document(evidence=3), "in finding 1, 'evidence'"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_run_is_exit_2(cli, tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    result = cli("report", tmp_path)
    assert result.exit_code == 2 and re.search(message, result.output), result.output


def test_fields_of_a_later_release_are_passed_over(tmp_path):
    (tmp_path / "run.json").write_text(document(colour="red", variant={"batch": 8}))
    assert read_run(tmp_path).findings == [Finding("c", {"batch": "8"}, "accuracy", Status.PASS, "m")]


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
