"""The bot's comment on a pull request, in GitHub's Markdown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from opassay.data.findings import remarks
from opassay.report.digest import Digest, Entry, Kind, Platform
from opassay.report.text import clip, counted, fence, markdown, printable

MARKER = "<!-- opassay-report -->"
# GitHub takes 65,536 characters. Bytes are counted, which are never fewer, and a workflow may add a line.
_LIMIT = 65_000
# Each section gets this many bytes before the gravest takes the rest, so that no kind of trouble is crowded out.
_SHARE = 3_000
# About a screen. Longer lists are folded.
_SCREEN = 25
# Inconclusive rows mostly share one reason.
_EXAMPLES = 3
_NAME, _SENTENCE = 200, 600
_TOLERANCE = ("accuracy", "precision", "triage")


@dataclass(frozen=True)
class _Section:
    opening: str
    lines: list[str]
    closing: str = ""
    rank: int = 0
    """Room goes to the lowest first."""

    def text(self, count: int) -> str:
        more = f"\n... and {len(self.lines) - count:,} more in the full report.\n" if count < len(self.lines) else ""
        return "".join([self.opening, *self.lines[:count], more, self.closing, "\n"])


def render(digest: Digest) -> str:
    head = f"{MARKER}\n### opassay\n\n{digest.tally}."
    head += f" [Full report]({_url(digest.link)})\n\n" if digest.link else "\n\n"
    tail = f"{digest.level.sentence} {digest.level.mark}\n"
    sections = [*_platforms(digest), *_tables(digest), *_accuracy(digest)]
    return head + _fit([each for each in sections if each.lines], _LIMIT - _size(head + tail)) + tail


def _fit(sections: list[_Section], room: int) -> str:
    counts: dict[int, int] = {}
    for share in (_SHARE, _LIMIT):
        for i, section in sorted(enumerate(sections), key=lambda pair: pair[1].rank):
            if i not in counts:
                if (frame := _size(section.text(0))) > room:
                    continue
                counts[i], room = 0, room - frame
            left = min(share, room)
            for line in section.lines[counts[i] :]:
                if (size := _size(line)) > left:
                    break
                counts[i], left, room = counts[i] + 1, left - size, room - size
    return "".join(sections[i].text(count) for i, count in sorted(counts.items()))


def _platforms(digest: Digest) -> Iterator[_Section]:
    lines = []
    for platform in digest.platforms:
        reason = platform.environment.get("aborted")
        if reason or len(digest.platforms) > 1:
            mark = {"aborted": "❌", "failed": "🔴", "passed": "✅"}[platform.outcome]
            why = f" - {_text(reason, _SENTENCE)}" if reason else ""
            lines.append(f"- {mark} {_text(platform.name, _NAME)}: {platform.outcome}{why}\n")
    yield _Section("", lines, rank=-1)


def _tables(digest: Digest) -> Iterator[_Section]:
    for platform in digest.platforms:
        where = f" on {_text(platform.name, _NAME)}" if len(digest.platforms) > 1 else ""
        timed = sorted((entry for entry in platform.entries if entry.rates), key=lambda entry: entry.kind.rank)
        compared = [entry for entry in timed if entry.rates and entry.rates.verdict]
        folded = [entry for entry in compared if entry.kind.mark == "✅"] if len(compared) > _SCREEN else []
        if shown := compared[: len(compared) - len(folded)]:
            opening = f"#### Performance{where}\n\n{_header(platform, compared)}"
            yield _Section(opening, list(map(_row, shown)), rank=shown[0].kind.rank)
        summary = f"✅ {counted(len(folded), 'test')} inside the threshold{where}"
        yield _folded(summary, list(map(_row, folded)), Kind.PASSED, _header(platform, compared))
        yield _Section("", list(_doubts(compared)), rank=Kind.INCONCLUSIVE.rank)
        alone = [(entry, entry.rates.cells()) for entry in timed if entry.rates and not entry.rates.verdict]
        lines = [f"| {_text(entry.test, _NAME)} | {batch} | {rate} |\n" for entry, (batch, rate, *_) in alone]
        header = f"| Test | Batch | Rate <br />{_commit(platform.environment.get('commit'))} |\n|:--|--:|--:|\n"
        yield _folded(f"{counted(len(lines), 'test')} timed with no baseline{where}", lines, Kind.SKIPPED, header)


def _doubts(compared: Sequence[Entry]) -> Iterator[str]:
    """What the marks of a table do not say."""
    for entry in [entry for entry in compared if entry.kind is Kind.INCONCLUSIVE][:_EXAMPLES]:
        yield f"⚠️ {_text(entry.test, _NAME)}: {_text(entry.finding.message, _SENTENCE)}\n\n"
    noisy = [entry.rates for entry in compared if entry.kind is Kind.NOISY and entry.rates]
    if highs := [each.ratio.high for each in noisy if each.ratio and each.ratio.high > 1 + each.threshold]:
        yield f"⚠️ In {counted(len(highs), 'row')} marked ✅, noise could hide up to {max(highs) - 1:.0%} more time.\n\n"


def _header(platform: Platform, compared: Sequence[Entry]) -> str:
    olds = [platform.environment, *(entry.finding.evidence for entry in compared)]
    old = next((each["baseline_commit"] for each in olds if each.get("baseline_commit")), None)
    new = platform.environment.get("commit")
    return (
        f"| Test | Batch | Rate new <br />{_commit(new)} | Rate old <br />{_commit(old or new)} | Diff | Compare |\n"
        "|:--|--:|--:|--:|--:|:-:|\n"
    )


def _commit(commit: object) -> str:
    return "unknown" if commit in (None, "unknown") else markdown(str(commit)[:6])


def _row(entry: Entry) -> str:
    assert entry.rates
    return f"| {' | '.join([_text(entry.test, _NAME), *entry.rates.cells(), entry.kind.mark])} |\n"


def _accuracy(digest: Digest) -> Iterator[_Section]:
    def lines(*kinds: Kind) -> list[str]:
        """A row of the table says all that there is to say of a plain comparison."""
        tabled = (Kind.SLOWER, Kind.FASTER, Kind.MISSING, Kind.INCONCLUSIVE)
        entries = [e for e in digest.of(*kinds) if not (e.rates and e.rates.verdict and e.kind in tabled)]
        return [_line(digest, entry, replay=i < _SCREEN) for i, entry in enumerate(entries)]

    for heading, kinds in (
        (digest.failures_are, [Kind.FAILED]),
        ("Could not be checked", [Kind.ERROR]),
        ("Warnings", [Kind.INCONCLUSIVE, Kind.CREEPING, Kind.STALE, Kind.EXPIRED, Kind.REMOVED]),
        ("Inherited failures", [Kind.INHERITED]),
        ("Known failures", [Kind.KNOWN]),
        ("Fixed", [Kind.FIXED]),
    ):
        if len(found := lines(*kinds)) > _SCREEN and kinds[0].rank > Kind.ERROR.rank:
            yield _folded(f"{heading} ({len(found):,})", found, kinds[0])
        else:
            yield _Section(f"#### {heading}\n\n", found, rank=kinds[0].rank)
    # Whether a test has passed does not depend on its speed.
    gravest: dict[tuple[str, str], Entry] = {}
    for entry in sorted(digest.entries, key=lambda entry: entry.precedence):
        if entry.finding.check != "speed":
            gravest.setdefault((entry.platform, entry.test), entry)
    for kind in (Kind.PASSED, Kind.SKIPPED):
        found = [_line(digest, entry) for entry in gravest.values() if entry.kind is kind]
        yield _folded(f"{kind.mark} {counted(len(found), 'test')} {kind.word}", found, kind)


def _line(digest: Digest, entry: Entry, replay: bool = False) -> str:
    finding, kind = entry.finding, entry.kind
    name, sentence = _text(digest.title(entry), _NAME), _text(entry.sentence, _SENTENCE)
    backend = _text(finding.variant.get("backend", "it"), _NAME)
    if kind is Kind.PASSED and finding.check in _TOLERANCE:
        return f"✅ {name}: PASSED: {backend} meets tolerance\n\n"
    if kind is Kind.FAILED and finding.check in _TOLERANCE:
        line = f"🔴{name}: FAILED: {backend} is not within tolerance - {sentence}"
    else:
        word, gap = "ERROR" if kind is Kind.ERROR else kind.word.upper(), "" if kind is Kind.FAILED else " "
        line = f"{kind.mark}{gap}{name}: {word}: {_text(finding.check, _NAME)} - {sentence}"
    notes = [_text(remark, _SENTENCE) for remark in remarks(finding) if not remark.startswith("inherited")]
    if replay and kind is Kind.FAILED:
        cures = [each.finding.evidence.get("workaround") for each in (entry, *entry.triage)]
        notes += [f"work round it: {_text(cure, _SENTENCE)}" for cure in cures if cure]
        command = printable(finding.evidence.get("replay", ""))
        if 0 < len(command) <= _SENTENCE:  # Half a command is of no use.
            padded = f" {command} " if "`" in command else command
            notes.append(f"replay: {fence(command)}{padded}{fence(command)}")
        if digest.link:
            notes.append(f"[details]({_url(digest.link)}#{entry.anchor})")
    return "".join([line, "\n", *(f"- {note}\n" for note in notes), "\n"])


def _folded(summary: str, lines: list[str], kind: Kind, header: str = "") -> _Section:
    return _Section(f"<details><summary>{summary}</summary>\n\n{header}", lines, "\n</details>\n", kind.rank)


def _url(link: str) -> str:
    return quote(link.partition("#")[0], safe="%/:?&=@+,;~")


def _text(value: object, limit: int) -> str:
    return markdown(clip(str(value), limit))


def _size(text: str) -> int:
    return len(text.encode())
