"""Turns real text, images or speech into a model's inputs, by the model's own tokenizer or processor."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from opassay.data.errors import UsageError, brief
from opassay.data.model_cases import ModelCase
from opassay.data.tensor_files import read_sources

Load = Callable[..., Any]

# Two lengths, so that a padding mask is at work.
_TEXT = (
    "When the river froze in January, the 14 ferries stayed in port, and for nine days the town's bread, "
    "post and doctor all came across the ice by sledge.",
    "Does anybody know why bridges freeze before roads do?",
)
# A sentence of Sense and Sensibility, from a LibriVox reading in the public domain, as CMU Sphinx cut it for its tests.
_SPEECH = Path(__file__).with_name("speech.wav")
_KINDS = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}


def inputs_for(case: ModelCase, main: str, model: Any, load: Load) -> tuple[dict[str, np.ndarray], list[str]]:
    """`main` is the name of the model's main input. Returns arrays by name, and notes."""
    takes = list(inspect.signature(model.forward).parameters)
    if case.inputs:
        sets = read_sources([str(case.path(name)) for name in case.inputs], "input", takes).get("", [])
        if len(sets) != 1 or not sets[0].keys() <= set(takes):
            raise UsageError(f"'{case.inputs[0]}' is not one set of arrays by name. Name them from {', '.join(takes)}.")
        return {str(name): np.array(x) for name, x in sets[0].items()}, []
    given = next((kind for kind in ("text", "images", "audio") if getattr(case, kind)), None)
    kind = _KINDS.get(main)
    if kind is None or given not in (None, kind):
        raise UsageError(f"'{case.source}' takes {main}. Give it {f'`{kind}` or ' if kind else ''}`inputs`.")
    files = [case.path(name) for name in (*case.images, *case.audio)]
    if kind == "text":
        batch = _text(case.text or _TEXT, load(transformers.AutoTokenizer))
    elif kind == "images":
        batch = _images(files, load)
    else:
        batch = _audio(files or [_SPEECH], load(transformers.AutoFeatureExtractor))
    arrays = {name: np.asarray(x) for name, x in batch.items() if name in takes}
    narrowed = {name: x.astype(np.float32 if x.dtype.kind == "f" else np.int64) for name, x in arrays.items()}
    return narrowed, [] if given else [f"it was fed opassay's sample {kind.removesuffix('s')}"]


def _text(texts: Sequence[str], tokenizer: Any) -> Mapping[str, Any]:
    # From a folder with no vocabulary, transformers makes a tokenizer for which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UsageError(f"'{tokenizer.name_or_path}' has no vocabulary. Save its tokenizer there, or give `inputs`.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(list(texts), padding=len(texts) > 1, truncation=True, return_tensors="np"))


def _images(files: Sequence[Path], load: Load) -> Mapping[str, Any]:
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    images = []
    for file in files or [Path(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))]:
        try:
            with Image.open(file) as image:
                images.append(image.convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            raise UsageError(f"Cannot read the image '{file}': {brief(error)}. Give a PNG or JPEG file.") from None
    return dict(load(AutoImageProcessor)(images, return_tensors="pt"))


def _audio(files: Sequence[Path], extractor: Any) -> Mapping[str, Any]:
    clips = [_clip(file, extractor.sampling_rate) for file in files]
    # Whisper's pads to its own fixed length, which the model needs.
    padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
    return dict(extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding))


def _clip(file: Path, rate: int) -> np.ndarray:
    from scipy import signal
    from scipy.io import wavfile

    try:
        own, samples = wavfile.read(file)
    except Exception as error:  # A truncated file raises several kinds.
        raise UsageError(f"Cannot read the audio '{file}': {brief(error)}. Give a WAV file.") from None
    if not len(samples):
        raise UsageError(f"The audio '{file}' has no samples. Record it again.")
    wave = samples.astype(np.float64).reshape(len(samples), -1).mean(1)
    if samples.dtype.kind != "f":
        wave = wave / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    common = math.gcd(own, rate)
    return np.asarray(signal.resample_poly(wave, rate // common, own // common), np.float32)
