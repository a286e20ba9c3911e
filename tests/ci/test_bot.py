"""The bot's script, against a stand-in for `gh` that keeps GitHub's side in a file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from opassay.analysis.merging import merge_runs
from opassay.data.run_file import read_run

BOT = Path(__file__).parents[2] / ".github/bot.py"
MARK = "<!-- opassay-report -->\n"
GH = """
import fnmatch, json, re, sys
from pathlib import Path

file, words = Path("github.json"), sys.argv[1:]
state = json.loads(file.read_text())
def after(option): return words[words.index(option) + 1] if option in words else None

if words[:2] == ["run", "download"]:
    run = next(run for run in state["runs"] if run["id"] == int(words[2]))
    paths = [path for path in run["files"] if fnmatch.fnmatch(path.split("/")[0], after("--pattern"))]
    for path in (Path(after("--dir"), path) for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "environment": {"platform": path.parent.name}, "findings": []}))
    sys.exit(not paths)
path, method = words[1].removeprefix("repos/owner/name/"), after("--method")
if method == "POST":
    assert path == "issues/7/comments"
    state["comments"].append({"id": 99, "user": {"login": "github-actions[bot]"}} | json.load(sys.stdin))
elif method == "PATCH":
    next(each for each in state["comments"] if path == f"issues/comments/{each['id']}").update(json.load(sys.stdin))
elif asked := re.fullmatch(r"actions/workflows/(.*)/runs.head_sha=(.*)&event=(.*)", path):
    print(json.dumps({"workflow_runs": [run for run in state["runs"] if tuple(run["of"]) == asked.groups()]}))
else:
    listed = [{"number": 7, "head": {"sha": "head"}}] if path.startswith("pulls?") else state["comments"]
    print(json.dumps([[each] for each in listed]))
file.write_text(json.dumps(state))
"""


@pytest.fixture
def bot(stand_in, tmp_path, monkeypatch):
    stand_in("gh", GH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_REPOSITORY", "owner/name")

    def call(job, commit, **state):
        Path("github.json").write_text(json.dumps(state))
        subprocess.run([sys.executable, BOT, job, commit, "."], check=True)
        return json.loads(Path("github.json").read_text())

    return call


def run(number, workflow, *files, event="pull_request", status="completed", conclusion="success"):
    return {"id": number, "of": [workflow, "head", event], "status": status, "conclusion": conclusion, "files": files}


def platforms(folder):
    return sorted(run.environment["platform"] for run in merge_runs([*map(read_run, Path(folder).glob("*/run.json"))]))


def test_one_comment_is_kept_up_to_date(bot):
    theirs = {"id": 1, "user": {"login": "someone"}, "body": f"{MARK}quoted"}
    state = {"comments": [theirs, {"id": 2, "user": None, "body": ""}]}
    for commit, text in (("head", "first"), ("head", "`$(second)` 🔴"), ("older", "late")):
        Path("comment.md").write_text(MARK + text, encoding="utf-8")
        state = bot("post", commit, **state)
    assert [comment["body"] for comment in state["comments"]] == [theirs["body"], "", f"{MARK}`$(second)` 🔴"]


GATE = run(2, "pull-request.yml", "runs-1/cpu/run.json", "runs-1/cpu/bench/run.json", "baseline/old/run.json")


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([run(1, "pull-request.yml", "runs-1/stale/run.json"), GATE, run(3, "gpu.yml", conclusion="skipped")], ["cpu"]),
        ([GATE, run(3, "gpu.yml", "runs-gpu/gpu/run.json")], ["cpu", "gpu"]),
        ([GATE, run(3, "gpu.yml", status="queued", conclusion=None)], ["Missing job", "cpu"]),
        ([run(2, "pull-request.yml", conclusion="failure")], ["Missing job"]),
        ([run(3, "gpu.yml", "runs-gpu/gpu/run.json")], ["Missing job", "gpu"]),
    ],
)
def test_a_workflow_that_left_no_run_is_shown_as_missing(bot, runs, expected):
    bot("gather", "head", runs=runs)
    assert platforms("runs") == expected
    assert platforms("baseline") == (["old"] if GATE in runs else [])


def test_only_a_push_gives_a_baseline(bot):
    bot("baseline", "head", runs=[GATE])
    assert platforms("baseline") == []
    bot("baseline", "head", runs=[GATE, run(1, "pull-request.yml", "runs-1/main/run.json", event="push")])
    assert platforms("baseline") == ["main"]
