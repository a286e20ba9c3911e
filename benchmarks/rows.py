"""One line of the scorecard."""

from dataclasses import dataclass, field


@dataclass
class Row:
    what: str
    target: str
    measured: str
    met: bool
    peers: str = ""
    details: dict = field(default_factory=dict)
