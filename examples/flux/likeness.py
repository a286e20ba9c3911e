"""Is the 16-bit image good enough, against the fp32 one?"""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from opassay import Status

# The report shows no more.
_STORED_SIDE = 512
_GAIN = 16


@dataclass(frozen=True)
class Targets:
    psnr: float
    ssim: float
    drift: float


# The drift is the relative error that opassay's precision target allows one row: sqrt(2 (1 - cosine)). An error of that
# share of a typical image's contrast, 0.4 of its range, is the PSNR. The SSIM is a choice.
TARGETS = {"fp16": Targets(35.0, 0.98, 0.045), "bf16": Targets(25.0, 0.9, 0.14)}


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    """In dB, of images from 0 to 1."""
    error = float(np.square(image.astype(float) - reference).mean())
    return -10 * math.log10(error) if error else math.inf


def ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """The mean over pixels and channels, with the usual constants and a Gaussian window of 1.5 pixels."""
    x, y = image.astype(float), reference.astype(float)
    local = partial(gaussian_filter, sigma=1.5, truncate=3.5, axes=(0, 1))
    mean_x, mean_y = local(x), local(y)
    squares = mean_x**2 + mean_y**2
    brightness = (2 * mean_x * mean_y + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local(x * y) - mean_x * mean_y) + 0.03**2) / (local(x * x + y * y) - squares + 0.03**2)
    return float((brightness * structure).mean())


def drift(latents: np.ndarray, reference: np.ndarray) -> float:
    """The length of the difference over that of the reference, for the worst image of the batch."""
    error, size = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (latents.astype(float) - reference, reference)
    )
    return float((error / size).max())


def pixels(image: np.ndarray) -> Image.Image:
    return Image.fromarray((np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8))


def judge(
    images: np.ndarray, references: np.ndarray, drifts: Sequence[float], dtype: str, targets: Targets
) -> tuple[Status, str, dict[str, Any]]:
    """Each figure is that of the worst image of the batch. The one with the lowest PSNR is shown."""
    pairs = list(zip(images, references, strict=True))
    psnrs, ssims = (np.array([measure(*pair) for pair in pairs]) for measure in (psnr, ssim))
    image, reference = pairs[psnrs.argmin()]
    shown = {"fp32 reference": reference, dtype: image, f"difference, times {_GAIN}": abs(image - reference) * _GAIN}
    evidence = {
        "psnr": float(psnrs.min()),
        "ssim": float(ssims.min()),
        "min_psnr": targets.psnr,
        "min_ssim": targets.ssim,
        "drift": {"errors": list(drifts), "limit": targets.drift},
        "images": [{"label": label, "png": _stored(each)} for label, each in shown.items()],
    }
    if not np.isfinite(references).all():
        return Status.FAIL, "The fp32 image has NaN or infinite values, so there is no reference.", evidence
    if not (np.isfinite(images).all() and np.isfinite(drifts).all()):
        step = next((f"step {i}" for i, each in enumerate(drifts, 1) if not math.isfinite(each)), "the VAE")
        return Status.FAIL, f"{dtype} is not good enough: there are NaN or infinite values from {step} on.", evidence
    figures = {
        f"PSNR {psnrs.min():.1f} dB (target {targets.psnr:g})": psnrs.min() >= targets.psnr,
        f"SSIM {ssims.min():.4f} (target {targets.ssim:g})": ssims.min() >= targets.ssim,
        f"drift {max(drifts):.2g} at step {np.argmax(drifts) + 1} (limit {targets.drift:g})": max(drifts)
        <= targets.drift,
    }
    if missed := [words for words, met in figures.items() if not met]:
        return Status.FAIL, f"The {dtype} image is not good enough: {', '.join(missed)}.", evidence
    for each in references:
        blank = np.broadcast_to(each.mean((0, 1)), each.shape)
        if psnr(blank, each) >= targets.psnr and ssim(blank, each) >= targets.ssim:
            return Status.INCONCLUSIVE, "An image of one colour would meet the targets too.", evidence
    return Status.PASS, f"The {dtype} image is good enough: {', '.join(figures)}.", evidence


def _stored(image: np.ndarray) -> str:
    (small := pixels(image)).thumbnail((_STORED_SIDE, _STORED_SIDE))
    small.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
