"""A check's answer, before the engine files it under a case and a variant."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opassay.data.findings import Status


@dataclass(frozen=True)
class Answer:
    status: Status
    message: str
    evidence: dict[str, Any]
    failing: list[Tensor] | None = None
    """The arguments on which a kernel failed."""
