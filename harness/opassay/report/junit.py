"""JUnit XML, as Jenkins and GitLab read it: a suite for each platform, and a test for each finding."""

import math
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from opassay.data.findings import Status, blocks, explanation, remarks
from opassay.report.digest import Digest, Entry, Platform
from opassay.report.text import clip, number, numbered, printable

# In characters. GitLab takes 30 MB a file, which leaves each of 10,000 failures about this much.
_NAME, _MESSAGE, _TEXT = 200, 400, 2000


def render(digest: Digest) -> str:
    suites = list(map(_suite, digest.platforms))
    totals = {key: str(sum(int(suite.attrib[key]) for suite in suites)) for key in ("tests", "failures", "errors")}
    root = Element("testsuites", name="opassay", attrib=totals)
    root.extend(suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _suite(platform: Platform) -> Element:
    environment = platform.environment
    suite = Element("testsuite", name=printable(platform.name))
    properties = SubElement(suite, "properties")
    for key in ("commit", "device", "processor", "gpu"):
        if key in environment:
            SubElement(properties, "property", name=key, value=printable(environment[key]))
    # GitLab drops a test whose name it has seen. Jenkins takes what stands before the last dot for a package.
    names = numbered([printable(f"{clip(entry.test, _NAME)} {entry.finding.check}") for entry in platform.entries])
    for entry, name in zip(platform.entries, names, strict=True):
        classname = printable(f"{platform.name}.{clip(entry.finding.case, _NAME)}")
        _fill(SubElement(suite, "testcase", classname=classname, name=name), entry)
    counts = Counter(result.tag for result in suite.iterfind("testcase/*"))
    suite.attrib |= {"tests": str(len(platform.entries)), "failures": str(counts["failure"])}
    suite.attrib |= {"errors": str(counts["error"]), "skipped": str(counts["skipped"])}
    if math.isfinite(seconds := number(environment.get("seconds"))):
        suite.set("time", f"{seconds:.3f}")
    if started := environment.get("started") or environment.get("time"):
        suite.set("timestamp", printable(started))
    return suite


def _fill(test: Element, entry: Entry) -> None:
    finding = entry.finding
    if finding.status is Status.PASS:
        if lines := remarks(finding):
            SubElement(test, "system-out").text = _text(lines)
        return
    if blocks(finding):
        tag = "error" if finding.status is Status.ERROR else "failure"
        result = SubElement(test, tag, type=printable(finding.evidence.get("fault", finding.check)))
        message = entry.sentence
    else:  # JUnit has no warning, and what could not have failed is not shown green.
        result, message = SubElement(test, "skipped"), f"{entry.kind.word}: {entry.sentence}"
    result.set("message", clip(printable(message), _MESSAGE))
    # GitLab shows the text alone, so it says everything.
    result.text = _text([line for each in (*entry.triage, entry) for line in explanation(each.finding)])


def _text(lines: list[str]) -> str:
    return clip("\n".join(clip(printable(line), _TEXT // 2) for line in lines), _TEXT)
