import pytest
from hypothesis import given
from hypothesis import strategies as st

from opassay.analysis.merging import merge_runs
from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status, exit_code
from opassay.data.run_file import Run, aborted

MACHINE = {"commit": "a", "platform": "Linux x86_64", "device": "cpu", "processor": "A", "plan": "p", "seconds": 60}


def run(case, status="pass", check="accuracy", **environment):
    return Run(MACHINE | environment, [Finding(case, {"dtype": "fp16"}, check, Status(status), f"{status}.")])


def shard(index, count=3, status="pass", **environment):
    return run(f"case{index}", status, shard=[index, count], **environment)


def green(merged):
    return "aborted" not in merged.environment and exit_code(merged.findings, strict=False) == 0


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=8))
def test_it_is_green_only_if_every_shard_got_to_its_end(tries):
    (merged,) = merge_runs([shard(i) if whole else aborted(shard(i), f"Shard {i} was killed.") for i, whole in tries])
    complete = {index for index, whole in tries if whole} == {1, 2, 3}
    assert ("aborted" not in merged.environment) == (exit_code(merged.findings, strict=False) == 0) == complete
    assert [f.case for f in merged.findings if f.check == "accuracy"] == sorted({f"case{i}" for i, _ in tries})
    assert merge_runs([merged]) == [merged]


def test_missing_shards_are_named():
    assert "Shard 2/3 is missing" in merge_runs([shard(1), shard(3)])[0].environment["aborted"]
    assert "Shards 1/3, 3/3 are missing" in merge_runs([shard(2)])[0].findings[-1].message


@pytest.mark.parametrize(
    "other",
    [{"commit": "b"}, {"plan": "q"}, {"platform": "Linux s390x"}, {"device": "cuda"}, {"versions": {"torch": "3"}}],
)
def test_a_shard_of_something_else_fills_no_gap(other):
    assert not any(map(green, merge_runs([shard(1, 2), shard(2, 2, **other)])))
    assert not any(map(green, merge_runs([shard(1, 2), shard(2, 3)])))


def test_the_runners_of_a_matrix_may_differ_a_little():
    one = shard(1, 2, versions={"python": "3.11.8"}, started="2030-01-01T08:31:00+00:00")
    two = shard(2, 2, versions={"python": "3.11.9"}, started="2030-01-01T08:30:00+00:00", processor="B", seconds=90)
    (merged,) = merge_runs([one, two])
    assert green(merged)
    assert (merged.environment["seconds"], merged.environment["started"]) == (90, two.environment["started"])


def test_a_second_try_hides_no_failure():
    (merged,) = merge_runs([aborted(shard(1, 1, "fail"), "Killed."), shard(1, 1)])
    assert [f.status for f in merged.findings] == ["fail", "pass"]


def test_each_platform_stands_alone():
    runs = [shard(1, 2), shard(1, 2, platform="Linux s390x"), shard(2, 2)]
    assert [(r.environment["platform"], green(r)) for r in merge_runs(runs)] == [
        ("Linux x86_64", True),
        ("Linux s390x", False),
    ]
    assert len(merge_runs([run("case"), run("case", processor="B")])) == 2


def test_the_steps_of_one_job_are_joined():
    steps = [shard(1, 1, "fail"), run("case1", check="speed", processor="B"), run("case1", "fail", "triage")]
    (merged,) = merge_runs(steps)
    assert [f.check for f in merged.findings] == ["accuracy", "speed", "triage"]
    assert merged.environment["seconds"] == 180
    assert merge_runs([run("case"), aborted(run("other"), "Killed.")])[0].environment["aborted"] == "Killed."


@pytest.mark.parametrize("value", ["1/3", [0, 3], [4, 3], [1, 10**9], [1]])
def test_a_malformed_shard(value):
    with pytest.raises(UsageError, match="--shard I/N"):
        merge_runs([run("case", shard=value)])
