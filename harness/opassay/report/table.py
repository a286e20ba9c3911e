"""CSV, for pandas and spreadsheets: a row for each finding, under the same columns whatever the run holds."""

import csv
import io
import math

from opassay.data.findings import blocks, known_state
from opassay.report.digest import Digest, Entry, Platform
from opassay.report.rates import ratio_in
from opassay.report.text import number, printable

_VARIANT = ("backend", "device", "dtype")
_TEXTS = ("change", "fault", "verdict", "replay")
_NUMBERS = (
    *("score", "max_abs", "cosine", "bits_lost", "seconds", "baseline_seconds", "ratio", "compile_seconds"),
    *("gb_per_s", "tflops", "roofline_share", "peak_memory"),
)
_COLUMNS = (
    *("platform", "commit", "case", *_VARIANT, "variant", "check", "status", "blocks", "message", "known", *_TEXTS),
    *(*_NUMBERS, "ratio_low", "ratio_high", "batch", "rate", "baseline_rate", "diff", "id"),
)


def render(digest: Digest) -> str:
    file = io.StringIO()
    file.write("\ufeff")  # Without it Excel does not read UTF-8. pandas skips it.
    writer = csv.DictWriter(file, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for platform in digest.platforms:
        for entry in platform.entries:
            writer.writerow(_row(platform, entry) | {"blocks": blocks(entry.finding)})
            writer.writerows(_row(platform, each) | {"blocks": False} for each in entry.triage)
    return file.getvalue()


def _row(platform: Platform, entry: Entry) -> dict[str, object]:
    finding, evidence = entry.finding, entry.finding.evidence
    texts = {key: finding.variant.get(key) for key in _VARIANT} | {key: evidence.get(key) for key in _TEXTS}
    texts |= {
        "platform": platform.name,
        "commit": platform.environment.get("commit"),
        "case": finding.case,
        "variant": " ".join(f"{key}={value}" for key, value in finding.variant.items() if key not in _VARIANT),
        "check": finding.check,
        "status": finding.status,
        "message": finding.message,
        "known": known_state(finding),
        "id": entry.anchor,
    }
    numbers = {key: number(evidence.get(key)) for key in _NUMBERS}
    if ratio := ratio_in(evidence):
        numbers |= {"ratio_low": ratio.low, "ratio_high": ratio.high}
    if rates := entry.rates:
        numbers |= {"batch": rates.batch, "rate": rates.new, "baseline_rate": rates.old, "diff": rates.diff}
    row: dict[str, object] = {key: _inert(text) for key, text in texts.items() if text is not None}
    return row | {key: value for key, value in numbers.items() if not math.isnan(value)}


def _inert(value: object) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
