import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from opassay.data.findings import Finding, Status
from opassay.data.run_file import Run, write_run

ROOT = Path(__file__).parents[2]
WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))


@pytest.mark.parametrize(
    "command", [["actionlint", *WORKFLOWS], ["shellcheck", ".ci/nightly", ".ci/report"]], ids=lambda c: c[0]
)
def test_lint(command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on the PATH.")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_no_text_becomes_code_and_one_job_may_write(path):
    workflow = pytest.importorskip("yaml").safe_load(path.read_text())
    assert "pull_request_target" not in workflow[True]  # YAML reads the key `on` as true.
    for name, job in workflow["jobs"].items():
        writes = [right for right, level in job.get("permissions", workflow["permissions"]).items() if level != "read"]
        assert writes == (["pull-requests"] if (path.stem, name) == ("comment", "post") else [])
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            if ".ci/nightly" in step.get("run", "") or "tox -e nightly" in step.get("run", ""):
                assert step["run"].startswith("exec "), "A cancelled job would not hear of it."
            if step.get("uses", "").startswith("actions/checkout"):
                assert step["with"]["persist-credentials"] is False and "ref" not in step["with"]


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, {"full": True, "rebuilds": 10, "no_history": False, "baseline": None}),
        ({"PULL_REQUEST": "7"}, {"full": False, "rebuilds": 0, "no_history": True, "baseline": "HEAD~1"}),
        ({"SELECTION": "a or $(b) 'c'"}, {"expression": "a or $(b) 'c'", "no_history": True}),
    ],
)
def test_the_script_gives_the_job_options_that_it_has(stand_in, variables, wanted):
    from opassay.cli.nightly import nightly

    stand_in("git", "")
    stand_in("tox", "import json, sys; print(json.dumps(sys.argv[1:]))")
    command = [ROOT / ".ci/nightly", "nightly", "out"]
    words = json.loads(subprocess.check_output(command, env={"PATH": os.environ["PATH"]} | variables))
    assert words[:3] == ["-e", "nightly", "--"]
    assert wanted.items() <= nightly.make_context("nightly", words[3:]).params.items()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("runs", "baseline", "expected", "status"),
    [
        (["pass"], None, 1, 0),
        (["fail"], None, 1, 1),
        (["fail"], "fail", 1, 0),
        (["pass"], "pass", 2, 2),
        ([], "pass", 1, 2),
        (["pass", "torn"], None, 2, 2),
    ],
)
def test_the_report_of_a_matrix_is_never_green_with_a_job_missing(stand_in, tmp_path, runs, baseline, expected, status):
    stand_in("opassay", "from opassay.cli.main import main; main()")
    for place, outcome in [*((f"runs/{n}", run) for n, run in enumerate(runs)), ("baseline/0", baseline)]:
        (tmp_path / place).mkdir(parents=True)
        if outcome == "torn":
            (tmp_path / place / "run.json").write_text('{"format": 1, "envi')
        elif outcome:
            finding = Finding("case", {}, "accuracy", Status(outcome), "A sentence.")
            write_run(Run({"platform": "Linux x86_64"}, [finding]), tmp_path / place)
    assert subprocess.run([ROOT / ".ci/report", tmp_path, str(expected)]).returncode == status
    assert ("OK for merge" in (tmp_path / "comment.md").read_text()) == (status == 0)
    assert ("aborted" in (tmp_path / "jenkins.txt").read_text()) == (status == 2)
    assert (tmp_path / "report.html").exists() and (tmp_path / "junit.xml").exists()
