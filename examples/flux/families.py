"""The stages of each FLUX, and how diffusers' pipeline calls them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    """Its folder, and its attribute on the pipeline."""
    model: str
    """Its class. The one that a folder names is never imported."""
    first_input: str
    outputs: Sequence[str]
    narrow: bool
    """Whether it runs in 16 bits when the image does."""
    compute: Callable[[Any, dict[str, Any]], Sequence[Any]]
    """Takes the torch module and its inputs, and gives the outputs that the pipeline uses."""
    answer: Callable[[Sequence[Any], Config], Any] = lambda outputs, _: outputs
    """Gives those outputs the form that the pipeline expects."""


@dataclass(frozen=True)
class Family:
    pipeline: str
    stages: Sequence[Stage]
    tokenizers: Mapping[str, str]


def tapped_layers(depth: int) -> tuple[int, ...]:
    """FLUX.2 klein reads these of Qwen3's 36 layers. A shallower encoder is read at the same quarters."""
    return (9, 18, 27) if depth >= 27 else tuple(depth * i // 4 for i in (1, 2, 3))


def _qwen(model: Any, inputs: dict[str, Any]) -> list[Any]:
    states = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
    return [states[i] for i in tapped_layers(model.config.num_hidden_layers)]


def _qwen_answer(outputs: Sequence[Any], config: Config) -> Any:
    return SimpleNamespace(hidden_states=dict(zip(tapped_layers(config["num_hidden_layers"]), outputs, strict=True)))


def _first(model: Any, inputs: dict[str, Any]) -> list[Any]:
    return [model(**inputs)[0]]


def _transformer(model: str) -> Stage:
    return Stage("transformer", f"diffusers.{model}", "hidden_states", ["velocity"], True, _first)


def _vae(model: str) -> Stage:
    return Stage("vae", f"diffusers.{model}", "z", ["image"], False, lambda vae, inputs: [vae.decode(**inputs)[0]])


_CLIP = Stage(
    "text_encoder",
    "transformers.CLIPTextModel",
    "input_ids",
    ["pooled"],
    True,
    lambda model, inputs: [model(**inputs).pooler_output],
    lambda outputs, _: SimpleNamespace(pooler_output=outputs[0]),
)
_T5 = Stage("text_encoder_2", "transformers.T5EncoderModel", "input_ids", ["tokens"], False, _first)
_QWEN = Stage(
    "text_encoder", "transformers.Qwen3Model", "input_ids", ["early", "middle", "late"], False, _qwen, _qwen_answer
)

FLUX1 = Family(
    "FluxPipeline",
    [_CLIP, _T5, _transformer("FluxTransformer2DModel"), _vae("AutoencoderKL")],
    {"tokenizer": "transformers.CLIPTokenizer", "tokenizer_2": "transformers.T5Tokenizer"},
)
KLEIN = Family(
    "Flux2KleinPipeline",
    [_QWEN, _transformer("Flux2Transformer2DModel"), _vae("AutoencoderKLFlux2")],
    {"tokenizer": "transformers.Qwen2Tokenizer"},
)
FAMILIES = {family.pipeline: family for family in (FLUX1, KLEIN)}
