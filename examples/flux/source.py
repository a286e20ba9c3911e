"""A diffusers folder. Its weights are read from safetensors alone, and none of its code is run."""

import json
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opassay import UsageError
from opassay.data.errors import brief
from opassay.data.files import require_file

from .families import FAMILIES, FLUX1, Family, Stage
from .options import Options

INDEX, CAPTION = "model_index.json", "caption.txt"
_AGAIN = "Download the pipeline again."
_WANTED = ("json", "safetensors", "txt", "jinja", "model")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    family: Family

    @property
    def caption(self) -> str:
        """What the folder wants said beside its images."""
        file = self.folder / CAPTION
        return file.read_text("utf-8", "replace").strip() if file.is_file() else ""

    def config(self, stage: str) -> dict[str, Any]:
        return read_json(self.folder / stage / "config.json")

    def require_fit(self, options: Options) -> None:
        """diffusers would make an image of another size, or ignore the prompt, with a warning at most."""
        patch = 2 ** len(self.config("vae").get("block_out_channels") or range(4))
        for flag, size in (("--image-height", options.image_height), ("--image-width", options.image_width)):
            if size % patch:
                raise UsageError(f"{flag} {size} is not a whole number of patches. Give a multiple of {patch}.")
        if options.prompt2 is not None and self.family is not FLUX1:
            raise UsageError("--prompt2 is T5's, and FLUX.2 klein has one text encoder. Leave it out.")

    def load(self, stage: Stage) -> Any:
        import torch

        options: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True, "local_files_only": True}
        if stage.model.startswith("transformers"):
            options |= {"dtype": torch.float32, "attn_implementation": "eager"}
        else:
            options |= {"torch_dtype": torch.float32}
        with _reading(folder := self.folder / stage.name):
            model, found = pkgutil.resolve_name(stage.model).from_pretrained(folder, **options)
        if missing := sorted(found["missing_keys"]):  # They would be left random.
            raise UsageError(f"'{folder}' lacks {len(missing)} of its weights, such as '{missing[0]}'. {_AGAIN}")
        return model.eval()

    def small_parts(self) -> dict[str, Any]:
        """The pipeline's arguments, other than its stages."""
        from diffusers import FlowMatchEulerDiscreteScheduler

        classes = {name: pkgutil.resolve_name(each) for name, each in self.family.tokenizers.items()}
        parts = {key: value for key, value in read_json(self.folder / INDEX).items() if key == "is_distilled"}
        for name, each in (classes | {"scheduler": FlowMatchEulerDiscreteScheduler}).items():
            with _reading(self.folder / name):
                parts[name] = each.from_pretrained(self.folder / name, local_files_only=True)
        return parts


def find(name: str, local_dir: Path | None) -> Source:
    """All that can be wrong with it and is quick to see is raised now."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        folder, short = path, path.resolve().name
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name.partition("/")[0]).exists():
        _family(_download(name, [INDEX], local_dir))
        folder, short = _download(name, [f"*/*.{ending}" for ending in _WANTED], local_dir), path.name
    else:
        raise UsageError(f"'{name}' is not a folder. Give --hf-model a diffusers folder, or OWNER/NAME on the hub.")
    source = Source(short, folder, _family(folder))
    for stage in source.family.stages:
        _require_safetensors(folder / stage.name, source.config(stage.name))
    for tokenizer in source.family.tokenizers:  # Without one, transformers makes a tokenizer that knows no word.
        if not any((folder / tokenizer / file).is_file() for file in ("tokenizer.json", "vocab.json", "spiece.model")):
            raise UsageError(f"'{folder / tokenizer}' has no vocabulary. {_AGAIN}")
    return source


def read_json(path: Path) -> dict[str, Any]:
    require_file(path, "pipeline's")
    with _reading(path):
        return {**json.loads(path.read_bytes())}


def _download(name: str, patterns: list[str], local_dir: Path | None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, local_dir=local_dir))
    except Exception as error:  # The hub's client, and the HTTP library under it, have many kinds.
        raise UsageError(
            f"'{name}' is no folder here, and cannot be downloaded: {brief(error, 200)}. "
            "Check the name; a gated model needs its licence accepted, and `hf auth login`."
        ) from None


def _family(folder: Path) -> Family:
    if not (folder / INDEX).is_file():
        raise UsageError(f"'{folder}' has no {INDEX}. Give the top folder of a diffusers pipeline.")
    index = read_json(folder / INDEX)
    if (kind := str(index.get("_class_name"))) not in FAMILIES:
        raise UsageError(f"'{folder}' holds a {kind}. Give a {' or a '.join(FAMILIES)}.")
    if index.get("scheduler") != ["diffusers", "FlowMatchEulerDiscreteScheduler"]:
        raise UsageError(f"'{folder}' has the scheduler {index.get('scheduler')}. Give it FLUX's own, of Euler steps.")
    return FAMILIES[kind]


def _require_safetensors(folder: Path, config: dict[str, Any]) -> None:
    """Even under `use_safetensors`, both libraries open any file that an index or a config points to."""
    named = [config["transformers_weights"]] if config.get("transformers_weights") else []
    for index in folder.glob("*.safetensors.index*.json"):
        with _reading(index):
            named += read_json(index)["weight_map"].values()
    if strays := [each for each in named if not str(each).endswith(".safetensors")]:
        raise UsageError(f"'{folder}' points to '{strays[0]}', which may be a pickle. Give its weights as safetensors.")
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"'{folder}' holds an adapter, which is not loaded. Merge it into the weights.")
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise UsageError(f"'{folder}' has no safetensors, and a pickle is never opened. Convert or download them.")
    for file in files:
        require_file(file, "weights")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Four libraries, each with its own errors for a damaged file.
        raise UsageError(f"Cannot load '{path}': {brief(error)}. {_AGAIN}") from None
