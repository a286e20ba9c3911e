"""Builds a small FLUX of the real diffusers and transformers classes, with seeded weights. It needs no network."""

import re
import string
import tempfile
import zlib
from pathlib import Path
from typing import Any

import click
import numpy as np

from opassay import UsageError

from .errors import quieten_libraries, reported
from .families import tapped_layers
from .source import CAPTION

WARNING = (
    "This is a small pipeline of the real classes with seeded random weights, and not the published FLUX. "
    "Its image is a texture that tests the arithmetic, and does not show the prompt."
)
_WIDTH, _LATENTS = 32, 4
# The length of the transformer's queries and keys. At 1, attention is nearly even, and positions hardly matter.
_SHARPNESS = 2
_TEXT = {"hidden_size": _WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
_BLOCKS = {"in_channels": 4 * _LATENTS, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
_VAE = {
    "block_out_channels": (8, 8, 16, 16),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 1,
    "latent_channels": _LATENTS,
    "norm_num_groups": 2,
}
_CHAT = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}assistant:"


def flux1() -> Any:
    import diffusers as d
    import transformers as t

    # CLIP pools at the highest token, so the end of the text comes last.
    words = [*_bytes(), *(f"{each}</w>" for each in _bytes()), "<|startoftext|>", "<|endoftext|>"]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    clip = t.CLIPTextConfig(vocab_size=len(words), num_hidden_layers=1, bos_token_id=0, eos_token_id=2, **_TEXT)
    sizes = {"d_model": _WIDTH, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 1}
    return d.FluxPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        tokenizer=t.CLIPTokenizer(vocab=_numbered(words), merges=[], model_max_length=77),
        text_encoder=t.CLIPTextModel(clip),
        tokenizer_2=t.T5Tokenizer(vocab=[(each, -1.0) for each in pieces], extra_ids=0),
        text_encoder_2=t.T5EncoderModel(t.T5Config(vocab_size=len(pieces), feed_forward_proj="gated-gelu", **sizes)),
        transformer=d.FluxTransformer2DModel(
            attention_head_dim=32,
            axes_dims_rope=(4, 14, 14),
            joint_attention_dim=_WIDTH,
            pooled_projection_dim=_WIDTH,
            guidance_embeds=True,
            **_BLOCKS,
        ),
        vae=d.AutoencoderKL(
            scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False, **_VAE
        ),
    )


def klein() -> Any:
    import diffusers as d
    import transformers as t

    words, depth = [*_bytes(), "<|endoftext|>"], 4
    qwen = t.Qwen3Config(vocab_size=len(words), num_hidden_layers=depth, num_key_value_heads=1, head_dim=16, **_TEXT)
    return d.Flux2KleinPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        tokenizer=t.Qwen2Tokenizer(vocab=_numbered(words), merges=[], chat_template=_CHAT),
        text_encoder=t.Qwen3ForCausalLM(qwen),
        transformer=d.Flux2Transformer2DModel(
            attention_head_dim=32,
            axes_dims_rope=(8, 8, 8, 8),
            joint_attention_dim=len(tapped_layers(depth)) * _WIDTH,
            guidance_embeds=False,
            **_BLOCKS,
        ),
        vae=d.AutoencoderKLFlux2(**_VAE),
        is_distilled=True,
    )


def build(family: str, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"'{folder}' is not empty. Remove it, or name another folder.")
    quieten_libraries()
    pipeline = {"flux1": flux1, "klein": klein}[family]()
    for name, part in pipeline.components.items():
        if hasattr(part, "named_parameters"):
            _seed(name, part)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as scratch:
        pipeline.save_pretrained(draft := Path(scratch, "whole"))
        (draft / CAPTION).write_text(f"{WARNING}\n")
        draft.replace(folder)


def _seed(stage: str, model: Any) -> None:
    """Activations stay near 1. A weight depends on its name alone, and not on torch's generator or the processor."""
    import torch

    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        noise = np.random.RandomState(zlib.crc32(f"{stage}.{name}".encode())).standard_normal(tuple(weight.shape))
        if name.endswith(("bias", "running_mean")):
            values = 0.1 * noise
        elif weight.ndim == 1:
            values = (1 + 0.1 * noise) * (_SHARPNESS if re.search(r"\.norm_(added_)?[qk]\.", name) else 1)
        elif "embed_tokens" in name or "embedding.weight" in name or "shared" in name:
            values = noise
        else:
            values = noise / np.sqrt(weight[0].numel())
        weight.copy_(torch.from_numpy(values))


def _bytes() -> list[str]:
    from tokenizers.pre_tokenizers import ByteLevel

    return sorted(ByteLevel.alphabet())


def _numbered(words: list[str]) -> dict[str, int]:
    return {word: i for i, word in enumerate(words)}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("family", type=click.Choice(["flux1", "klein"]))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(family: str, folder: Path) -> None:
    """Write a small FLUX.1 or FLUX.2 klein, with seeded random weights, as the diffusers folder FOLDER."""
    with reported():
        build(family, folder)
    click.echo(f"Wrote {folder}. {WARNING}")


if __name__ == "__main__":
    main()
