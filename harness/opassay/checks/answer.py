"""A check's answer, before the engine files it under a case and a variant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opassay.data.findings import Status, gravest


@dataclass(frozen=True)
class Answer:
    status: Status
    message: str
    evidence: dict[str, Any]
    failing: list[Tensor] | None = None
    """The arguments on which a kernel failed."""


def worst_of(answers: Sequence[Answer]) -> tuple[int, Answer]:
    """Of the answers on several sets of inputs, the one that speaks for all, and its position."""
    status = gravest(answer.status for answer in answers)

    def badness(pair: tuple[int, Answer]) -> tuple[bool, float]:
        evidence = pair[1].evidence
        derived_fails = evidence.get("derived", {}).get("status") == Status.FAIL
        return derived_fails, evidence.get("score", -evidence.get("cosine", 0.0))

    return max(((i, answer) for i, answer in enumerate(answers) if answer.status is status), key=badness)
