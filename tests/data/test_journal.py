import math
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from opassay.data import journal as module
from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status, exit_code
from opassay.data.journal import NAME, Journal
from opassay.data.run_file import Run, read_run, write_run

SAMPLE = Path(__file__).parent / "samples/journal-format-1.jsonl"
ENVIRONMENT = {"commit": "abc", "plan": "p", "started": "2030-01-01T08:30:00+01:00", "versions": {"torch": "2"}}


def found(name, status="pass", **evidence):
    return [Finding(name, {"dtype": "fp16"}, "accuracy", Status(status), "Naïve.\n", evidence)]


def opened(folder, addresses="abc", **changes):
    return closing(Journal(folder, ENVIRONMENT | changes, list(addresses)))


@pytest.fixture
def cut(tmp_path):
    """A run that was killed after two of its three items."""
    with opened(tmp_path) as journal:
        journal.begin("opassay run", {})
        journal.add("b", found("b", "fail", got=math.nan))
        journal.add("a", found("a"))
    return tmp_path


def test_run_json_is_aborted_and_up_to_date_at_every_step(tmp_path):
    write_run(Run({}, found("yesterday")), tmp_path)
    with opened(tmp_path) as journal:
        journal.begin("opassay run", {})
        for done in ("", "c", "ac", "abc"):
            if new := set(done) - set(journal.done):
                journal.add(*new, found(*new))
            run = read_run(tmp_path)
            assert [f.case for f in run.findings] == [*done, "run"]
            assert f"{3 - len(done)} of 3 items" in run.environment["aborted"]
            assert exit_code(run.findings, strict=False) == 2
        journal.end()
    assert exit_code(read_run(tmp_path).findings, strict=False) == 0 and "aborted" not in read_run(tmp_path).environment


def test_a_journal_torn_at_any_byte_resumes_with_its_whole_lines(cut):
    data = (cut / NAME).read_bytes()
    ends = [i + 1 for i, byte in enumerate(data) if byte == ord("\n")]
    for size in sorted({*range(0, len(data), 41), *ends, *(end - 1 for end in ends)}):
        (cut / NAME).write_bytes(data[:size])
        kept = ["b", "a"][: max(0, sum(end <= size for end in ends) - 1)]
        for expected in (kept, [*kept, "c"]):
            with opened(cut) as journal:
                journal.resume()
                assert list(journal.done) == expected
                journal.begin("opassay run", {})
                journal.add("c", found("c"))


@pytest.mark.parametrize(
    "change", [{"plan": "q"}, {"shard": [1, 2]}, {"commit": "def"}, {"versions": {"torch": "3"}}, {"gpu": "H100"}]
)
def test_another_run_is_not_resumed_and_nothing_is_lost(cut, change):
    before = {file: file.read_bytes() for file in cut.iterdir()}
    with opened(cut, **change) as journal, pytest.raises(UsageError, match="Leave out --resume"):
        journal.resume()
    assert {file: file.read_bytes() for file in cut.iterdir()} == before


@pytest.mark.parametrize(("head", "text"), [('{"format": 2}', "another release"), ("[]", "damaged")])
def test_a_strange_journal(tmp_path, head, text):
    (tmp_path / NAME).write_text(head + "\n")
    with opened(tmp_path) as journal, pytest.raises(UsageError, match=text):
        journal.resume()


def test_without_resume_it_starts_afresh(cut):
    with opened(cut) as journal:
        journal.begin("opassay run", {})
    with opened(cut) as journal:
        journal.resume()
        assert not journal.done


def test_an_item_whose_workers_were_lost_is_tried_again(tmp_path):
    with opened(tmp_path) as journal:
        journal.begin("opassay run", {})
        journal.add("a", found("a", "error", fault="lost"))
    with opened(tmp_path) as journal:
        journal.resume()
        assert not journal.done


def test_the_stored_sample_resumes(tmp_path):
    shutil.copy(SAMPLE, tmp_path / NAME)
    with opened(tmp_path, started="later") as journal:
        journal.resume()
        run = journal.end("Interrupted")
    assert [(f.case, f.status) for f in run.findings] == [("a", "pass"), ("b", "fail"), ("run", "error")]
    assert run.environment["started"] == ENVIRONMENT["started"] and run.environment["seconds"] >= 4620


def test_rewriting_takes_a_bounded_share_of_the_time(tmp_path, monkeypatch):
    """On a pretended clock an item takes 0.1 s, and a row 1 ms to write. After every item, that would be 500 s."""
    now, spent = [0.0], []

    def write(environment, rows, folder):
        spent.append(len(rows) / 1000)
        now[0] += spent[-1]

    monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(module, "write_rows", write)
    monkeypatch.setattr(module, "mark_known", list)
    monkeypatch.setattr("os.fsync", lambda _: None)
    with opened(tmp_path, map(str, range(1000))) as journal:
        journal.begin("opassay run", {})
        for number in range(1000):
            now[0] += 0.1
            journal.add(str(number), found("case"))
    assert sum(spent) < 8 and spent[-1] > 0.8
    assert len((tmp_path / NAME).read_text().splitlines()) == 1001
