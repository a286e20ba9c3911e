"""However a plan is run, it gives the same findings."""

import json
import signal
import socket
import sys
from importlib.util import find_spec

import psutil
import pytest

from opassay.analysis.merging import merge_runs
from opassay.data.findings import exit_code
from opassay.data.run_file import read_run
from tests.scale.suite import ALL, GRAPHS, alive, essence, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux ends a child with its parent.")
_serial = {}


@pytest.fixture
def serial(suite, cli):
    def run(selection):
        if selection[1] not in _serial:
            result = cli("run", suite.cases, *selection, "--out", "serial")
            assert result.exit_code == 1, result.output
            _serial[selection[1]] = essence(suite.folder / "serial")
            suite.made()
        return _serial[selection[1]]

    return run


SELECTIONS = [pytest.param(GRAPHS, id="graphs"), pytest.param(ALL, id="kernels", marks=pytest.mark.nightly)]


@pytest.mark.parametrize("selection", SELECTIONS)
def test_two_jobs_agree_with_one_though_processes_are_killed(suite, serial, cli, tmp_path, selection):
    expected = serial(selection)
    traps = {"kill-worker-overflow": "overflow"} | ({"kill-kernel": "double"} if selection is ALL else {})
    for trap in traps:
        suite.trap(trap)
    result = cli("run", suite.cases, *selection, "--jobs", 2, "--out", tmp_path)
    run = read_run(tmp_path)
    assert (result.exit_code, suite.armed()) == (1, []), result.output
    assert essence(run) == expected
    assert {f.case for f in run.findings if "retries" in f.evidence} == set(traps.values())
    assert "was run again" in result.output
    assert run.environment["jobs"] == 2 and "aborted" not in run.environment


@pytest.mark.parametrize("selection", SELECTIONS)
def test_three_shards_merge_into_the_whole(suite, serial, cli, tmp_path, selection):
    expected = serial(selection)
    for index in (1, 2, 3):
        cli("run", suite.cases, *selection, "--shard", f"{index}/3", "--out", tmp_path / str(index))
    shards = [read_run(tmp_path / str(index)) for index in (3, 1, 2)]
    (merged,) = merge_runs(shards)
    assert sum(len(shard.findings) for shard in shards) == len(expected)
    assert sorted(essence(merged), key=str) == sorted(expected, key=str)
    report = cli("report", tmp_path / "1", tmp_path / "3", "--format", "jenkins")
    assert "aborted after" in report.output and "2/3" in report.output


@pytest.mark.nightly
def test_a_backend_that_is_killed_from_outside_is_no_failure(suite, serial, tmp_path):
    expected = serial(GRAPHS)
    suite.trap("kill-backend-last")
    assert suite.finish(*GRAPHS, "--out", tmp_path)[0] == 1
    assert essence(tmp_path) == expected
    assert {f.case for f in read_run(tmp_path).findings if "retries" in f.evidence} == {"last"}


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("number", "options", "reason"),
    [
        (signal.SIGKILL, [], "did not get to its end"),
        (signal.SIGKILL, ["--jobs", 2], "did not get to its end"),
        (signal.SIGTERM, [], "Stopped by SIGTERM"),
        (signal.SIGINT, ["--jobs", 2], "Interrupted"),
    ],
)
def test_a_killed_run_is_aborted_and_resume_finishes_it(suite, serial, cli, tmp_path, number, options, reason):
    expected = serial(GRAPHS)
    suite.trap("hang-last")
    with suite.start(*GRAPHS, *options, "--out", tmp_path) as process:
        try:
            suite.await_traps(process)
            left = 1 if options else 2  # The other worker goes on.
            until(lambda: f"{left} of 6 items" in read_run(tmp_path).environment["aborted"])
            assert "Another run is writing" in cli("run", suite.cases, *GRAPHS, "--out", tmp_path).output
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(number)
        assert "Traceback" not in process.communicate()[0]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not any(map(alive, children)), 30)
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    cut = read_run(tmp_path)
    assert reason in cut.environment["aborted"] and cut.findings[-1].status == "error"
    assert [row for row in essence(cut) if row[0] in ("first", "overflow")] == [r for r in expected if r[0] != "last"]

    refused = cli("run", suite.cases, *GRAPHS, "--seed", 1, "--resume", "--out", tmp_path)
    assert refused.exit_code == 2 and "It began as: opassay run" in refused.output
    assert read_run(tmp_path) == cut
    suite.made()
    resumed = cli("run", suite.cases, *GRAPHS, "--resume", "--out", tmp_path)
    whole = read_run(tmp_path)
    assert resumed.exit_code == 1 and "FAIL  overflow" in resumed.output
    assert [name for name, _ in suite.made()] == ["last"] * left
    assert essence(whole) == expected
    assert "aborted" not in whole.environment and whole.environment["started"] == cut.environment["started"]


def test_resume_refuses_findings_of_other_code(suite, cli, tmp_path):
    options = ["run", suite.cases, "-k", "first-onnxruntime-fp32", "--resume", "--out", tmp_path]
    assert "with 0 of 1 items" in cli(*options).output
    assert "with 1 of 1 items" in cli(*options).output
    neighbour = suite.cases.with_name("neighbour.py")
    text = neighbour.read_text()
    try:
        neighbour.write_text("WRONG = 3\n")
        result = cli(*options)
    finally:
        neighbour.write_text(text)
    assert result.exit_code == 2 and "neighbour.py' changed" in result.output


def test_an_empty_shard_says_so_and_still_counts(suite, cli, tmp_path):
    options = ["run", suite.cases, "-k", "first-onnxruntime-fp32", "--shard"]
    results = [cli(*options, f"{index}/2", "--out", tmp_path / str(index)) for index in (1, 2)]
    assert [result.exit_code for result in results] == [0, 2] and "fewer shards" in results[1].output
    (merged,) = merge_runs([read_run(tmp_path / "1"), read_run(tmp_path / "2")])
    assert exit_code(merged.findings, strict=True) == 0


@pytest.mark.parametrize(
    ("options", "text"),
    [
        *((["--shard", shard], "I/N") for shard in ("0/3", "4/3", "3", "1/0", "a/b", "", "1/5000")),
        *((["--jobs", jobs], "number of workers") for jobs in ("0", "-1", "two")),
        *((["--ray", address], "not an address") for address in ("auto", "local", "", "head", "head:0", "head:70000")),
        (["--resume"], "--out DIR"),
    ],
)
def test_bad_options(cli, options, text):
    result = cli("run", *options)
    assert result.exit_code == 2 and text in result.output


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed.")
def test_no_cluster_is_started_where_none_answers(suite, cli, tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # It never listens.
        before = psutil.Process().children()
        result = cli("run", suite.cases, "--ray", f"127.0.0.1:{ours.getsockname()[1]}", "--out", tmp_path / "out")
    assert result.exit_code == 2 and "No Ray cluster answers" in result.output
    assert psutil.Process().children() == before and not (tmp_path / "out").exists()
