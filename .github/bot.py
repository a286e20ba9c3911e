"""What the workflows ask of GitHub, through its own `gh`. Usage: bot.py baseline|gather|post COMMIT FOLDER"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

GATE, GPU = "pull-request.yml", "gpu.yml"
MARK = "<!-- opassay-report -->"
AUTHOR = "github-actions[bot]"
MISSING = Path(__file__).parents[1] / ".ci/missing"


def baseline(commit: str, folder: Path) -> None:
    """The gate's run of the push of `commit`, which no pull request can have written."""
    run = _latest(GATE, commit, "push")
    if not run or not _download(run, "runs-*", folder / "baseline"):
        print(f"::notice::{commit} has no stored run, so every failure counts as new.")


def gather(commit: str, folder: Path) -> None:
    """The runs of a pull request's head. Where a workflow has left none yet, an aborted one stands in."""
    for workflow in (GATE, GPU):
        run = _latest(workflow, commit, "pull_request")
        if not run and workflow == GPU:
            continue
        if not run or run["status"] != "completed" or not _download(run, "runs-*", folder / "runs"):
            shutil.copytree(MISSING, folder / "runs/missing", dirs_exist_ok=True)
        elif workflow == GATE:
            _download(run, "baseline", folder / "baseline")


def post(commit: str, folder: Path) -> None:
    """To the pull requests whose head is `commit` now, so that a late run never overwrites a newer one's comment."""
    body = json.dumps({"body": (folder / "comment.md").read_text(encoding="utf-8")})
    for pull in _listed("pulls?state=open&per_page=100"):
        if pull["head"]["sha"] == commit:
            comments = f"issues/{pull['number']}/comments"
            ours = [
                c for c in _listed(comments) if (c["user"] or {}).get("login") == AUTHOR and c["body"].startswith(MARK)
            ]
            method, path = ("PATCH", f"issues/comments/{ours[0]['id']}") if ours else ("POST", comments)
            _api(path, "--method", method, "--input", "-", text=body)


def _latest(workflow: str, commit: str, event: str) -> dict[str, Any] | None:
    runs = json.loads(_api(f"actions/workflows/{workflow}/runs?head_sha={commit}&event={event}"))["workflow_runs"]
    return max((run for run in runs if run["conclusion"] != "skipped"), key=lambda run: run["id"], default=None)


def _download(run: dict[str, Any], pattern: str, folder: Path) -> bool:
    """Keeps each NAME/run.json of the artifacts, and nothing else of them. False if there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["gh", "run", "download", str(run["id"]), "--pattern", pattern, "--dir", scratch]
        # It fails where nothing matches. If it fails half-way, the report shows the missing shards.
        subprocess.run([*command, "--repo", os.environ["GITHUB_REPOSITORY"]], check=False)
        files = [file for file in sorted(Path(scratch).glob("*/*/run.json")) if not file.is_symlink()]
        for number, file in enumerate(files):
            target = folder / f"{run['id']}-{number}"
            target.mkdir(parents=True)
            shutil.copyfile(file, target / "run.json")
    return bool(files)


def _listed(path: str) -> list[dict[str, Any]]:
    return [entry for page in json.loads(_api(path, "--paginate", "--slurp")) for entry in page]


def _api(path: str, *options: str, text: str = "") -> str:
    command = ["gh", "api", f"repos/{os.environ['GITHUB_REPOSITORY']}/{path}", *options]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (baseline, gather, post)}
    if len(sys.argv) != 4 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
