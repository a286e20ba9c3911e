"""diffusers' own pipeline, with a graph in the place of each torch model.

So the tokens, the noise, the schedule and the packing of latents are diffusers', and the pipeline holds no weights.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .families import FLUX1, Stage, tapped_layers
from .options import Options
from .source import Source

Run = Callable[[Stage, Mapping[str, np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Generated:
    images: np.ndarray
    """[batch, height, width, 3], from 0 to 1."""
    latents: list[np.ndarray]
    """After each step."""


def generate(source: Source, options: Options, run: Run, on_step: Callable[[int], None]) -> Generated:
    import diffusers

    stages = {stage.name: _StandIn(source, stage, run, options.position_offset) for stage in source.family.stages}
    pipeline = getattr(diffusers, source.family.pipeline)(**stages, **source.small_parts())
    pipeline.set_progress_bar_config(disable=True)
    latents = []

    def keep(_pipeline: Any, step: int, _time: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
        latents.append(values["latents"].numpy())
        on_step(step + 1)
        return {}

    if source.family is FLUX1:
        own: dict[str, Any] = {"prompt_2": options.prompt2}
    else:
        own = {"text_encoder_out_layers": tapped_layers(source.config("text_encoder")["num_hidden_layers"])}
    result = pipeline(
        prompt=options.prompt,
        height=options.image_height,
        width=options.image_width,
        num_inference_steps=options.denoising_steps,
        guidance_scale=options.guidance_scale,
        max_sequence_length=options.max_sequence_length,
        num_images_per_prompt=options.batch_size,
        generator=torch.Generator().manual_seed(options.seed),
        callback_on_step_end=keep,
        output_type="np",
        **own,
    )
    return Generated(result.images, latents)


class _StandIn(nn.Module):
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, source: Source, stage: Stage, run: Run, offset: int) -> None:
        super().__init__()
        self._stage, self._run, self._offset, self._config = stage, run, offset, source.config(stage.name)
        self.config = SimpleNamespace(**{"guidance_embeds": False} | self._config)
        if stage.name == "vae":  # It is small. FLUX.2 keeps the scale of its latents among its weights.
            vae = source.load(stage)
            self.config, self.bn = vae.config, getattr(vae, "bn", None)

    def forward(self, *first: Tensor, **named: Any) -> Any:
        inputs = dict(zip([self._stage.first_input], first, strict=False)) | named
        feeds = {name: x.contiguous().numpy() for name, x in inputs.items() if isinstance(x, Tensor)}
        feeds |= {name: feeds[name] + self._offset for name in ("img_ids", "txt_ids") if name in feeds}
        return self._stage.answer([torch.tensor(y) for y in self._run(self._stage, feeds)], self._config)

    decode = forward

    def cache_context(self, _name: str) -> nullcontext[None]:
        return nullcontext()
