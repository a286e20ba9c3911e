import re

import pytest

from tests.report.runs import COMMIT, finding, run

BUILD = {"build": "14586", "title": "Fuse the rotary embedding of GPT-J", "started": "2026-03-01T08:30:59-05:00"}
PREFIX = "Jenkins Linux amd64 Build #14586 [push] Fuse the rotary embeddin..."


@pytest.mark.parametrize(("minutes", "text"), [(77, "1 hr 17 min"), (43.9, "43 min"), (60, "1 hr 0 min")])
def test_a_build_starts_by_its_own_clock_and_passes(report, minutes, text):
    lines = report("jenkins", run(finding(), seconds=minutes * 60, **BUILD))
    assert lines == f"{PREFIX} started at 08:30\n\n{PREFIX} passed after {text}\n"


def test_a_title_that_fits_is_not_cut(report):
    title = "[NNPA] Mend a_b's 24 chr"
    assert f"[push] {title} passed" in report("jenkins", run(finding(), title=title))


def test_the_excerpt_is_of_the_first_error(report):
    log = "\n".join(f"line {i}" for i in range(100))
    findings = [
        finding("listed", "fail", known={"state": "failing", "reason": "Upstream."}),
        finding("first", "error", "It crashed.", log=log),
        *[finding(f"later{i}", "fail") for i in range(50)],
    ]
    lines = report("jenkins", run(*findings, seconds=600, **BUILD)).splitlines()
    assert lines[2] == f"{PREFIX} failed after 10 min"
    assert lines[4:6] == [
        f"Jenkins build for {COMMIT} commit finished as FAILURE",
        "Detected error during opassay testing:",
    ]
    assert lines[7:9] == ["ERROR  first  ort  accuracy", "      It crashed."]
    assert lines[-3:] == ["      line 99", "... and 50 more", "```"]


def test_each_architecture_reports_by_itself_and_aborted_is_not_passed(report):
    runs = [
        run(finding(), build=1, seconds=60),
        run(finding(), build=2, seconds=60, platform="Linux ppc64le", aborted="It was killed."),
        run(finding(), build=3, seconds=60, platform="Linux s390x", shard=[1, 2]),
    ]
    lines = report("jenkins", *runs)
    ends = re.findall(r"Linux (\w+) Build #(\d).* (\w+) after 1 min", lines)
    assert ends == [("amd64", "1", "passed"), ("ppc64le", "2", "aborted"), ("s390x", "3", "aborted")]
    assert "It was killed." in lines and "Shard 2/2 is missing" in lines


def test_the_started_line_needs_no_run(cli, monkeypatch):
    monkeypatch.setenv("BUILD_NUMBER", "7")
    output = cli("report", "--format", "jenkins", "--started").output
    assert re.fullmatch(r"Jenkins \w+ \w+ Build #7 \[.*\] .+ started at \d\d:\d\d\n", output)
