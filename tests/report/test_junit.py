from xml.etree import ElementTree

import pytest

from opassay.data.run_file import read_run
from opassay.report.text import printable
from tests.report.runs import HOSTILE, SAMPLE, finding, hostile_run, run, timed

# By element: the attributes that it must have, those that it may have, and its children. This is within what
# junit-10.xsd of Jenkins' xUnit plugin allows, which is stricter than the JUnit plugin and GitLab.
RESULT = (set(), {"type", "message"}, set())
RULES = {
    "testsuites": (set(), {"name", "time", "tests", "failures", "errors"}, {"testsuite"}),
    "testsuite": (
        {"tests"},
        {"name", "failures", "errors", "skipped", "time", "timestamp"},
        {"properties", "testcase"},
    ),
    "properties": (set(), set(), {"property"}),
    "property": ({"name", "value"}, set(), set()),
    "testcase": ({"name", "classname"}, {"time"}, {"failure", "error", "skipped", "system-out"}),
    "system-out": (set(), set(), set()),
} | dict.fromkeys(("failure", "error", "skipped"), RESULT)


def valid(text):
    root = ElementTree.fromstring(text.encode())
    for element in root.iter():
        required, optional, children = RULES[element.tag]
        assert required <= element.attrib.keys() <= required | optional
        assert {child.tag for child in element} <= children
    for suite in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(suite.get(attribute)) == len(list(suite.iter(tag)))
    names = [(test.get("classname"), test.get("name")) for test in root.iter("testcase")]
    assert len(set(names)) == len(names)  # GitLab keeps only the first of a name.
    return root


def test_a_real_run_is_valid(report):
    sample = read_run(SAMPLE)
    root = valid(report("junit", sample))
    assert int(root.get("tests")) == sum(each.check != "triage" for each in sample.findings)
    assert all(each.message in "".join(root.itertext()) for each in sample.findings if each.status == "fail")


def test_only_what_fails_the_gate_is_red_and_only_a_pass_is_green(report):
    findings = [finding(status, status) for status in ("pass", "fail", "error", "inconclusive", "skip")]
    findings += [finding(state, "fail", known={"state": state, "reason": "Why."}) for state in ("failing", "expired")]
    findings += [finding("inherited", "fail", change="inherited"), timed("slower", 50, status="fail")]
    findings += [timed("untimed", None)]
    root = valid(report("junit", run(*findings)))
    results = {}
    for test in root.iter("testcase"):
        results.setdefault("".join(child.tag for child in test), []).append(test.get("name").split()[0])
    assert results == {
        "": ["pass"],
        "error": ["error"],
        "failure": ["fail", "expired", "slower"],
        "skipped": ["inconclusive", "skip", "failing", "inherited", "untimed"],
    }


def test_two_tries_and_two_platforms_keep_their_own_tests(report):
    root = valid(report("junit", run(finding()), run(finding(status="fail")), run(finding(), platform="Linux s390x")))
    assert [(suite.get("name"), suite.get("tests")) for suite in root] == [("Linux amd64", "2"), ("Linux s390x", "1")]


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_hostile_text_stays_text(report, text):
    failure = valid(report("junit", hostile_run(text))).find(".//failure")
    assert failure.get("message") == failure.text.splitlines()[0] == printable(text)
