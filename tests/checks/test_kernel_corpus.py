import pytest

import opassay as oa
from tests.corpus.kernel_corpus import ENTRIES


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_verdict_matches_label(entry):
    result = oa.check(entry.candidate, entry.reference, *entry.make_inputs(), domains=entry.domains)
    assert result.status == ("pass" if entry.correct else "fail"), f"{entry.why}\n{result}"
