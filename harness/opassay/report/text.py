"""Users' text, made safe to show, and numbers as people read them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

# Control characters, marks that reorder a line, and code points that UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]")
_MARKDOWN = re.compile(
    # An underscore inside a word is no emphasis, and a bracket starts no link without the parenthesis.
    r"(?P<markup>[\\`*~|&<>]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\()"
    # GitHub finds mentions, references, emoji, links and formulas in the rendered text, where no escape protects.
    r"|(?P<live>@|#(?=\d)|:(?=//|[\w+-]+:)|(?<![^\W_])(www(?=\.)|GH-(?=\d)))|\$",
    re.IGNORECASE,
)


def printable(value: object) -> str:
    """On one line, with what cannot be seen written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def markdown(value: object) -> str:
    """Text for the middle of a line or a table's cell, which GitHub shows as it is and notifies nobody of."""

    def defused(match: re.Match[str]) -> str:
        if match["markup"]:  # Unlike a backslash, an entity holds in tables and inside HTML too.
            return f"&#{ord(match[0])};"
        return f"{match[0]}&#8203;" if match["live"] else "<span>$</span>"  # The first has no width.

    return _MARKDOWN.sub(defused, printable(value))


def fence(text: str, least: int = 1) -> str:
    """Backticks that nothing in `text` can close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def number(value: object) -> float:
    """A stored number, which may be absent or, like "inf", a string. NaN where there is none."""
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbered(names: Sequence[str], separator: str = " ") -> Iterator[str]:
    """The same names, with a number after each that would repeat."""
    seen: Counter[str] = Counter()
    for name in names:
        while name in seen:
            seen[name] += 1
            name = f"{name}{separator}{seen[name]}"
        seen[name] = 1
        yield name
