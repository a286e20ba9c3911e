"""What a run records about the machine and the software that it ran on."""

import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("opassay", "torch", "numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "openvino", "triton")


def describe_environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "commit": _commit(),
        "device": device,
        "processor": _processor(),
        **_gpu(device),
        "platform": f"{platform.system()} {platform.machine()}",
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
    }


def _commit() -> str:
    """The commit of the project in the working directory, which is the code under test."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return "unknown"


def _gpu(device: str) -> dict[str, str]:
    torch = sys.modules.get("torch")  # A process that has not imported it has used no GPU through it.
    if device == "cuda" and torch and torch.cuda.is_available():
        return {"gpu": torch.cuda.get_device_name()}
    return {}


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
