"""Whether two runs were timed on the same kind of machine."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# Clouds give several generations of processor one name, and only the model number tells them apart.
_HARDWARE = ("device", "gpu", "processor", "processor_model", "platform", "cores", "threads")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What one of the two did not record is no difference."""
    keys = [key for key in _HARDWARE if old.get(key) and new.get(key) and old[key] != new[key]]
    return [f"{key.replace('_', ' ')} {old[key]} against {new[key]}" for key in keys]


def machine_of(environment: Mapping[str, Any]) -> str:
    counted = ("cores", "threads")
    return ", ".join(
        f"{environment[key]} {key}" if key in counted else str(environment[key])
        for key in _HARDWARE
        if environment.get(key)
    )


def describe_processor() -> dict[str, Any]:
    """What matters to a time, beyond the processor's name."""
    facts: dict[str, str] = {}
    with suppress(OSError):
        rows = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in rows}
    return processor_keys(os.cpu_count(), facts.get("cpu family"), facts.get("model"))


def processor_keys(cores: object, family: object, model: object) -> dict[str, Any]:
    return ({"processor_model": f"{family}/{model}"} if family and model else {}) | ({"cores": cores} if cores else {})
