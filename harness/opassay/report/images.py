"""The images that a finding holds. A stored run may come from anyone, so only their pixels reach the page."""

import base64
import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from opassay.data.findings import Finding

_MOST = 4
# Characters of base64, and pixels. Both are tested before anything is unpacked.
_LONGEST, _LARGEST = 16_000_000, 2048 * 2048
_KEPT_SIDE, _SHOWN_SIDE = 512, 340


@dataclass(frozen=True)
class Picture:
    label: str
    base64: str = ""
    """Of a PNG that we wrote. Empty if the stored one could not be read."""
    width: int = 0
    height: int = 0


def stored_images(finding: Finding) -> list[Mapping[str, Any]]:
    images = finding.evidence.get("images")
    return [each if isinstance(each, dict) else {} for each in images[:_MOST]] if isinstance(images, list) else []


def picture_of(stored: Mapping[str, Any]) -> Picture:
    label, text = str(stored.get("label", "")), stored.get("png")
    if not isinstance(text, str) or len(text) > _LONGEST:
        return Picture(label)
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = Image.open(io.BytesIO(base64.b64decode(text, validate=True)), formats=["PNG"])
            if opened.width * opened.height > _LARGEST:
                return Picture(label)
            pixels = Image.frombytes("RGB", opened.size, opened.convert("RGB").tobytes())
    except Exception:  # Pillow has errors of many kinds for a damaged file.
        return Picture(label)
    pixels.thumbnail((_KEPT_SIDE, _KEPT_SIDE))
    pixels.save(file := io.BytesIO(), "PNG")
    width, height = (max(1, side * _SHOWN_SIDE // max(pixels.size)) for side in pixels.size)
    return Picture(label, base64.b64encode(file.getvalue()).decode(), width, height)
