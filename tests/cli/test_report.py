import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opassay.data.run_file import write_run
from tests.report.runs import FORMATS, SAMPLE, finding, run, timed

FIRST_RELEASE = Path(__file__).parents[1] / "data/samples/run-format-1.json"
# What each format says of a run that must not be merged.
RED = {
    "html": "not recommended",
    "markdown": "not recommended",
    "junit": "<error",
    "jenkins": "finished as",
    "csv": "True",
}
EXCUSED = finding(status="fail", change="inherited"), finding(status="error", check="triage")


@pytest.mark.parametrize("form", FORMATS)
def test_a_run_from_before_there_were_pictures_renders(cli, form):
    result = cli("report", FIRST_RELEASE, "--format", form)
    assert result.exit_code == 0 and "falls to 0.9923" in result.output


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("partial", "words"),
    [
        (run(finding(), shard=[1, 3]), "are missing"),
        (run(finding(), aborted="It was killed."), "It was killed."),
        (run(*EXCUSED, aborted="It was killed."), "It was killed."),
        (run(finding(status="skip")), "Nothing was checked"),
        (run(), "Nothing was checked"),
    ],
    ids=["shards", "killed", "killed in triage", "skipped", "empty"],
)
def test_a_partial_run_is_never_green(cli, tmp_path, form, partial, words):
    result = cli("report", write_run(partial, tmp_path), "--format", form, "--exit-code")
    assert result.exit_code == 2 and RED[form] in result.output and words in result.output
    result = cli("report", write_run(run(finding()), tmp_path), "--format", form, "--exit-code")
    assert result.exit_code == 0 and RED[form] not in result.output


@pytest.mark.parametrize("form", FORMATS)
def test_a_pass_that_its_rates_belie_is_red_in_every_format(cli, tmp_path, form):
    result = cli("report", write_run(run(timed("t", 50)), tmp_path), "--format", form, "--exit-code")
    assert result.exit_code == 1 and (RED | {"junit": "<failure"})[form] in result.output


def test_it_reads_pytest_benchmarks_files(cli):
    path = Path(__file__).parents[1] / "corpus/speed/pytest-benchmark.json"
    result = cli("report", path, "--baseline", path, "--exit-code")
    assert result.exit_code == 0 and "| 0.00% | ✅ |" in result.output


def test_the_exit_status_is_the_runs_when_asked(cli):
    assert cli("report", FIRST_RELEASE).exit_code == 0
    assert cli("report", FIRST_RELEASE, "--exit-code").exit_code == 1
    assert cli("report", FIRST_RELEASE, "--exit-code", "--baseline", FIRST_RELEASE).exit_code == 0


def test_the_files_ending_chooses_the_format(cli, tmp_path):
    result = cli("report", FIRST_RELEASE, "-o", tmp_path / "new/folder/junit.XML")
    assert (tmp_path / "new/folder/junit.XML").read_text().startswith("<?xml") and "not recommended" in result.output


def test_a_byte_order_mark_and_crlf_change_nothing(cli, tmp_path):
    (tmp_path / "run.json").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("report", tmp_path).output == cli("report", SAMPLE).output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing to report"),
        (["absent"], "not a readable run"),
        (["cut.json"], "truncated"),
        (["newer.json"], "Upgrade"),
        ([".", "--baseline", "cut.json"], "truncated"),
        ([".", "--baseline", "other.json"], "same platform"),
        ([".", "--noise", "0"], "with --baseline"),
        ([".", "--started"], "no run yet"),
        ([".", "-o", "run.json"], "overwrite"),
        ([".", "-o", "."], "is a folder"),
        ([".", "-o", "run.json/report.html"], "Cannot write"),
    ],
)
def test_bad_input_gets_a_remedy_and_loses_nothing(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    text = write_run(run(finding()), tmp_path).read_text()
    files = {"run.json": text, "cut.json": text[:-40], "newer.json": json.dumps({"format": 2}), "kept.md": "Earlier."}
    files["other.json"] = text.replace("x86_64", "s390x")
    for name, content in files.items():
        Path(name).write_text(content)
    result = cli("report", "-o", "kept.md", *arguments)
    assert result.exit_code == 2 and words in result.output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_it_needs_neither_torch_nor_a_utf8_locale():
    script = "import sys; sys.modules.update(torch=None, onnx=None); from opassay.cli.main import main; main()"
    arguments = ["report", SAMPLE, "--baseline", SAMPLE, "--format", "html", "--plots", "1"]
    source = str(Path(__file__).parents[2] / "harness")
    environment = os.environ | {"PYTHONPATH": source, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, env=environment)
    assert done.returncode == 0 and "✓" in done.stdout.decode() and b"<svg" in done.stdout, done.stderr
