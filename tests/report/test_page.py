"""The page as a file. test_browser.py has it on a screen."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.synthetic_runs import synthetic_run
from opassay.data.run_file import read_run
from opassay.report import comment, jenkins, junit, page, table
from opassay.report.digest import digest
from tests.report.runs import SAMPLE, finding, run, timed


def titles(text):
    return re.findall(r'<svg [^>]*aria-label="([^"]*)"', text)


def test_a_finding_keeps_its_link_from_run_to_run(report):
    def links(*findings):
        return set(re.findall(r'id="(f-[^"]*)"', report("html", run(*findings))))

    assert links(finding("b", "fail", "Other words.")) < links(finding("a"), finding("b"))


def test_the_gravest_failures_get_the_plots_and_the_rest_say_so(report):
    points = {"true": [1.0, 2.0], "got": [1.0, "nan"], "worst": 1}
    old = finding("old", "fail", change="inherited", scatter=points)
    text = report("html", run(old, finding("new", "fail", scatter=points)), options=["--plots", 1])
    new_card, old_card = text.split("<article")[1:]
    assert titles(new_card) == ["Result against the truth"] and not titles(old_card) and "--plots" in old_card


def test_one_fault_in_many_dtypes_does_not_fill_the_first_screen(report):
    same = [finding("rope", "fail", variant={"dtype": str(i)}) for i in range(9)]
    assert "glu" in report("html", run(*same, finding("glu", "fail"))).partition("<nav")[0].partition("<main")[2]


def test_a_cell_is_not_green_where_accuracy_was_skipped(report):
    matrix = report("html", run(finding(check="structure"), finding(status="skip"))).partition("<tbody")[2]
    assert "✓" not in matrix.partition("</tbody>")[0]


@pytest.mark.parametrize(
    "evidence",
    [
        {"heat_map": {"shape": [], "axes": [], "edges": [0.1, 0.3, 1, 3, 10, 100, 1000], "rows": ["x"]}},
        {"ulps": {"format": "fp16", "counts": [], "over": [], "nonfinite": 3, "honest": "nan"}},
        {"scatter": {"true": ["inf"], "got": ["nan"], "worst": 1}},
        {"cosines": {"rows": 1, "lowest": [-1.0]}, "target": 1.0},
        {"drift": {"errors": [0.0, 1e300, "inf", "nan", -1], "limit": 0.04}},
        {"profile": [{"node": "a", "op": "Add", "max_abs": 0.0, "min_abs": None, "error": "inf"}], "limit": "inf"},
        {"subgraph": [{"name": f"n{i}", "op": "Add", "inputs": ["t0"], "outputs": [f"t{i}"]} for i in range(99)]},
    ],
    ids=lambda evidence: next(iter(evidence)),
)
def test_extreme_evidence_is_drawn(report, evidence):
    text = report("html", run(finding(status="fail", **evidence)))
    assert titles(text) and "A plot is missing" not in text


def test_a_ratio_with_no_bounds_is_drawn(report):
    slow = timed("t", 50, verdict="inconclusive", ratio=2.0, interval=[0, "inf"], speedup={"ratio": 0.01})
    assert len(titles(report("html", run(slow)))) == 2


KEYS = sorted(
    {key for each in read_run(SAMPLE).findings for key in each.evidence}
    | {"known", "change", "creep", "log", "images", "png", "label", "caption", "drift", "errors"}
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["", "nan", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "points", "state"]), inner),
    max_leaves=3,
)


@pytest.mark.nightly
@given(st.dictionaries(st.sampled_from(KEYS), JUNK, min_size=20), JUNK)
def test_evidence_of_any_form_loses_no_finding(evidence, junk):
    findings = [replace(each, evidence=evidence) for each in (finding(status="fail"), timed("quick", 1))]
    found = digest([run(*findings, **dict.fromkeys(("title", "time", "started", "seconds", "versions"), junk))])
    assert "quick" in page.render(found, 4) and "quick" in table.render(found) and "quick" in junit.render(found)
    assert "bert" in comment.render(found) and "bert" in jenkins.render(found)


@pytest.mark.nightly
def test_ten_thousand_failures_stay_small_and_each_has_its_link():
    found = digest([synthetic_run(10_000, failing=1.0, per_case=1)])
    text = page.render(found, 0)
    assert len(text.encode()) < 9e6  # The plots that are left out here take less than the rest.
    assert len(set(re.findall(r' id="(f-[^"]*)"', text))) == text.count(' id="f-') == 10_000
