"""The lines that a Jenkins bot posts: one when a build starts, and one when it ends. Each platform has its own."""

from datetime import datetime
from typing import Any

from opassay.data.findings import blocks, explanation, subject
from opassay.report.digest import Digest, Platform
from opassay.report.platforms import system_of
from opassay.report.text import clip, fence, markdown, number, printable

_TITLE = 24
_EXCERPT_LINES, _EXCERPT_WIDTH = 20, 600


def render(digest: Digest) -> str:
    return "\n".join(map(_build, digest.platforms))


def started(environment: dict[str, Any]) -> str:
    """By the clock of the machine that ran the build. Nothing, for a run that did not record its start."""
    try:
        return f"{_prefix(environment)} started at {datetime.fromisoformat(environment['started']):%H:%M}\n"
    except (KeyError, TypeError, ValueError):
        return ""


def _prefix(environment: dict[str, Any]) -> str:
    title = clip(str(environment.get("title") or environment.get("commit") or "unknown"), _TITLE)
    build, event = environment.get("build") or 0, environment.get("event") or "push"
    return f"Jenkins {markdown(system_of(environment))} Build #{markdown(build)} [{markdown(event)}] {markdown(title)}"


def _build(platform: Platform) -> str:
    environment = platform.environment
    seconds = number(environment.get("seconds"))
    after = f" after {_duration(seconds)}" if 0 <= seconds < float("inf") else ""
    paragraphs = [started(environment), f"{_prefix(environment)} {platform.outcome}{after}\n"]
    if platform.outcome != "passed":
        result = "ABORTED" if platform.outcome == "aborted" else "FAILURE"
        excerpt = "\n".join(_excerpt(platform))
        paragraphs.append(
            f"Jenkins build for {markdown(environment.get('commit', 'unknown'))} commit finished as {result}\n"
            f"Detected error during opassay testing:\n{fence(excerpt, 3)}\n{excerpt}\n{fence(excerpt, 3)}\n"
        )
    return "\n".join(filter(None, paragraphs))


def _duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} hr {minutes} min" if hours else f"{minutes} min"


def _excerpt(platform: Platform) -> list[str]:
    """The first error, since later ones often follow from it."""
    first, *later = (entry for entry in platform.entries if blocks(entry.finding))
    lines = [*explanation(first.finding), *(f"triage: {entry.finding.message}" for entry in first.triage)]
    lines += str(first.finding.evidence.get("log") or "").splitlines()[-_EXCERPT_LINES:]
    lines = ["  ".join([first.finding.status.upper(), *subject(first.finding)]), *(f"      {line}" for line in lines)]
    lines = lines[: 2 * _EXCERPT_LINES] + ([f"... and {len(later):,} more"] if later else [])
    if reason := platform.environment.get("aborted"):
        lines.append(f"aborted: {reason}")
    return [clip(printable(line), _EXCERPT_WIDTH) for line in lines]
