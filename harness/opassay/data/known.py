"""Known failures: those that a project lists in its pyproject.toml, so that they are shown and do not fail the gate."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from typing import Any

from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status, explained, identity
from opassay.data.project import read_project

_TABLE = "known-failures"
_REQUIRED = ("case", "check", "reason")
_OPTIONAL = ("variant", "message", "expires")


@dataclass(frozen=True)
class _Entry:
    case: list[str]
    check: list[str]
    variant: dict[str, list[str]]
    message: str
    reason: str
    expires: date | None

    def covers(self, finding: Finding) -> bool:
        return (
            _matches(self.case, finding.case)
            and _matches(self.check, explained(finding)[2])
            and all(k in finding.variant and _matches(v, finding.variant[k]) for k, v in self.variant.items())
            and (finding.status is Status.PASS or self.message in finding.message)
        )


def mark_known(findings: Iterable[Finding]) -> list[Finding]:
    """Give evidence `known` to what the nearest pyproject.toml lists. With no findings, this only checks the list."""
    findings, entries, today = list(findings), _read_entries(), datetime.now(UTC).date()
    # Triage shares the fate of the failure that it explains.
    failures = {identity(finding): finding for finding in findings if finding.status is Status.FAIL}
    judged = [failures.get(explained(f), f) if f.check == "triage" else f for f in findings]
    return [
        _marked(finding, [entry for entry in entries if entry.covers(failure)], today)
        for finding, failure in zip(findings, judged, strict=True)
    ]


def _marked(finding: Finding, covering: list[_Entry], today: date) -> Finding:
    evidence = {key: value for key, value in finding.evidence.items() if key != "known"}
    # An error is never excused: it says that nothing is known about the case.
    if covering and finding.status in (Status.FAIL, Status.PASS):
        entry = max(covering, key=lambda entry: entry.expires or date.max)
        expired = entry.expires is not None and entry.expires < today
        state = "passing" if finding.status is Status.PASS else "expired" if expired else "failing"
        evidence["known"] = {"state": state, "reason": entry.reason}
        evidence["known"] |= {"expires": entry.expires.isoformat()} if entry.expires else {}
    return replace(finding, evidence=evidence)


def _matches(patterns: list[str], text: str) -> bool:
    """Only `*` is special, since names hold brackets."""
    return any(re.fullmatch(".*".join(map(re.escape, each.split("*"))), text, re.DOTALL) for each in patterns)


def _read_entries() -> list[_Entry]:
    table, path = read_project("known failures")
    rows = table.get(_TABLE, []) if isinstance(table, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows) or "known_failures" in table:
        raise UsageError(f"Cannot read the known failures in '{path}'. Start each with [[tool.opassay.{_TABLE}]].")
    return [_entry(row, f"Known failure {number} in '{path}'") for number, row in enumerate(rows, 1)]


def _entry(row: dict[str, Any], where: str) -> _Entry:
    if unknown := sorted(row.keys() - {*_REQUIRED, *_OPTIONAL}):
        raise UsageError(
            f"{where} has the unknown key '{unknown[0]}'. Use {', '.join(_REQUIRED + _OPTIONAL)}; "
            'a backend or dtype goes in variant = { dtype = "fp16" }.'
        )
    if missing := [key for key in _REQUIRED if not str(row.get(key, "")).strip()]:
        raise UsageError(f"{where} has no {missing[0]}. Give each a case, a check and a reason.")
    for key in ("reason", "message"):
        if not isinstance(row.get(key, ""), str):
            raise UsageError(f"{where} has a {key} that is not text. Put it in quotes.")
    if not isinstance(variant := row.get("variant", {}), dict):
        raise UsageError(f'{where} has a variant that is not a table. Write it like variant = {{ dtype = "fp16" }}.')
    try:
        expires = date.fromisoformat(str(row["expires"])) if "expires" in row else None
    except ValueError:
        raise UsageError(
            f"{where} expires on '{row['expires']}', which is no date. Write it like 2030-01-31."
        ) from None

    def patterns(key: str, value: object) -> list[str]:
        items: list[Any] = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) for item in items):
            raise UsageError(f"{where} has {key} = {value!r}. Give a name in quotes, or a list of them.")
        return items

    return _Entry(
        patterns("case", row["case"]),
        patterns("check", row["check"]),
        {key: patterns(key, value) for key, value in variant.items()},
        row.get("message", ""),
        row["reason"].strip(),
        expires,
    )
