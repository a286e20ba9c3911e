"""Builds a model anew before every run. Running one build again cannot show that its compiler varies."""

from collections.abc import Iterator, Mapping

import numpy as np

from opassay.runners import host
from opassay.runners.backends import Backend
from opassay.runners.child import Child
from opassay.runners.protocol import Build


def rebuilders(backend: Backend, count: int, seed: int) -> Iterator[Child]:
    """A process for each rebuild, with empty compiler caches and a hash order of its own."""
    for i in range(count):
        yield Child(backend.target, {"PYTHONHASHSEED": str((seed + i + 1) % 2**32)}, cold=True)


def recompiled(
    backend: Backend, build: Build, feeds: Mapping[str, np.ndarray], count: int, child: Child | None = None
) -> list[str]:
    """As `Backend.digests`, but equal digests also mean the same placement."""
    call = f"{__name__}:digest", backend.target, build, feeds
    return [child.call(*call, timeout=backend.timeout) if child else backend.call(*call) for _ in range(count)]


def digest(target: str, build: Build, feeds: Mapping[str, np.ndarray]) -> str:
    """In the child."""
    host.build(target, build)
    (bits,) = host.digests(feeds, 1)
    region = host.placement().region
    host.release()
    return repr((bits, sorted(region.values) if region else None))
