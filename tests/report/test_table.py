import csv
import io
import math

import pandas as pd
import pytest

from opassay.data.run_file import read_run
from opassay.report.text import printable
from tests.report.runs import HOSTILE, SAMPLE, finding, hostile_run, run, timed


def frame(text):
    return pd.read_csv(io.BytesIO(text.encode()))


def test_pandas_reads_a_row_for_each_finding(report):
    sample = read_run(SAMPLE)
    table = frame(report("csv", sample))
    assert sorted(table["message"]) == sorted(each.message for each in sample.findings)
    assert table.columns[0] == "platform" and table["id"].is_unique and table["blocks"].dtype == bool


def test_numbers_stay_numbers(report):
    table = frame(report("csv", run(timed("t", 96, ratio=1.04, interval=[0, math.inf]), finding(score=math.inf))))
    assert list(table.loc[0, ["rate", "baseline_rate", "diff", "ratio_high"]]) == pytest.approx(
        [96, 100, -0.04, math.inf]
    )
    assert table["score"].dtype == float and table.loc[1, "score"] == math.inf


@pytest.mark.parametrize("text", [*HOSTILE, "+1", "-1", " =1", "\t=1"], ids=range(len(HOSTILE) + 4))
def test_hostile_text_is_no_formula_and_no_row(report, text):
    written = report("csv", hostile_run(text))
    rows = list(csv.DictReader(io.StringIO(written)))
    assert len(rows) == len(written.splitlines()) - 1 == 6
    assert rows[0]["case"].removeprefix("'") == printable(text)
    assert not [cell for row in rows for key, cell in row.items() if cell.strip()[:1] in set("=+-@") and key != "diff"]
