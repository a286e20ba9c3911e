"""Whether two runs were timed on the same kind of machine."""

from collections.abc import Mapping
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
