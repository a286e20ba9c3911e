import subprocess
from datetime import datetime

import pytest

from opassay.data.environment import describe_environment


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {})


def test_the_commit_and_its_subject():
    assert describe_environment("cpu")["commit"] == "unknown"
    subprocess.run(["git", "init", "-q"], check=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false"]
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "Naïve  <b>\n\nWhy."], check=True)
    environment = describe_environment("cpu")
    assert (len(environment["commit"]), environment["title"]) == (40, "Naïve  <b>")
    assert datetime.fromisoformat(environment["started"]) <= datetime.fromisoformat(environment["time"])
    assert not {"build", "event", "aborted"} & environment.keys()


@pytest.mark.parametrize(
    ("variables", "event"),
    [
        ({"BUILD_NUMBER": "7", "CHANGE_ID": "12"}, "pull request #12"),
        ({"GITHUB_RUN_NUMBER": "7", "GITHUB_REF": "refs/pull/12/merge"}, "pull request #12"),
        ({"GITHUB_RUN_NUMBER": "7", "GITHUB_REF": "refs/heads/main"}, None),
    ],
)
def test_the_build(monkeypatch, variables, event):
    monkeypatch.setattr("os.environ", variables)
    environment = describe_environment("cpu")
    assert (environment["build"], environment.get("event")) == ("7", event)
