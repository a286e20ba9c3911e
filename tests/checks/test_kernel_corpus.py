import pytest

import opassay as oa
from tests.corpus import kernel_corpus, more_kernels

MISSED = {"adamw/step/bf16": "The fault is about one bf16 ulp, which the reference's own roundings exceed."}


def marked(entry):
    marks = [pytest.mark.xfail(reason=MISSED[entry.name], strict=True)] if entry.name in MISSED else []
    return pytest.param(entry, id=entry.name, marks=marks)


@pytest.mark.parametrize("entry", [marked(entry) for entry in kernel_corpus.ENTRIES + more_kernels.ENTRIES])
def test_verdict_matches_label(entry):
    result = oa.check(entry.candidate, entry.reference, *entry.make_inputs(), domains=entry.domains)
    assert result.status == ("pass" if entry.correct else "fail"), f"{entry.why}\n{result}"
