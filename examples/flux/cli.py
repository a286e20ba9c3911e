"""The command. Nothing heavy is imported until its options have been read."""

from pathlib import Path
from typing import Any

import click

from opassay import UsageError
from opassay.cli.judging import Between

from .errors import reported
from .options import Options

PROMPT = "A cat holding a sign that says hello world"
_FOLDER = {"type": click.Path(file_okay=False, path_type=Path), "metavar": "DIR"}
_SIDE = {"type": click.IntRange(1, 2**16), "default": 1024, "metavar": "PIXELS"}


def _count(least: int, most: int, default: int) -> dict[str, Any]:
    return {"type": click.IntRange(least, most), "default": default, "metavar": "N"}


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.option("--hf-model", required=True, metavar="FOLDER|NAME", help="A diffusers folder, or its name on the hub.")
@click.option("--prompt", default=PROMPT)
@click.option("--prompt2", help="T5's prompt, in FLUX.1. By default the same.")
@click.option("--image-height", **_SIDE)
@click.option("--image-width", **_SIDE)
@click.option("--denoising-steps", **_count(1, 1000, 50))
@click.option("--guidance-scale", type=Between(0, 100), default=3.5, metavar="X")
@click.option("--max-sequence-length", **_count(1, 512, 512), help="Tokens of the prompt.")
@click.option("--batch-size", **_count(1, 64, 1), help="Images of the prompt.")
@click.option("--seed", **_count(0, 2**32, 0), help="Of the starting noise.")
@click.option("--position-offset", **_count(0, 2**20, 0), help="Add this to all of the transformer's positions.")
@click.option("--fp16", is_flag=True, help="Also make the image in fp16, and compare it with fp32's.")
@click.option("--bf16", is_flag=True, help="The same in bf16.")
@click.option("--passes", metavar="A,B", help="As for `opassay fuse`, with the same default.")
@click.option("--check-steps", **_count(1, 2000, 3), help="How many of a stage's calls are checked.")
@click.option("--min-psnr", type=Between(0, 1000), metavar="DB", help="Default: 35 for fp16, 25 for bf16.")
@click.option("--min-ssim", type=Between(-1, 1), metavar="X", help="Default: 0.98 for fp16, 0.9 for bf16.")
@click.option("--max-drift", type=Between(0, 1000), metavar="X", help="Default: 0.045 for fp16, 0.14 for bf16.")
@click.option("--benchmark-runs", **_count(0, 10_000, 0), help="Also time each fp32 stage over this many calls.")
@click.option("--backend", metavar="NAME", help="What runs the fp32 graphs: onnxruntime (the default) or torch.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--timeout", type=Between(0, 1e6, min_open=True), default=3600, metavar="SECONDS", help="Of one check.")
@click.option("--local-dir", **_FOLDER, help="Download into this folder, and not into the hub's cache.")
@click.option("--compile-dir", **_FOLDER, default="opassay-out/flux-graphs", help="For the ONNX graphs.")
@click.option("--output-dir", **_FOLDER, default="opassay-out/flux", help="For images, run.json and report.html.")
@click.option("--exhaustive-tune", is_flag=True, hidden=True)
def main(exhaustive_tune: bool, **values: Any) -> None:
    """Make an image with FLUX.1 or FLUX.2 klein, from stages that are exported, fused and checked.

    Exit status: 0 if nothing failed, 1 if a check failed, 2 if the job could not be done.
    """
    with reported():
        if exhaustive_tune:
            raise UsageError("--exhaustive-tune searches MIGraphX's kernels, and none is used here. Leave it out.")
        from .source import find

        options = Options(**values)
        source = find(options.hf_model, options.local_dir)
        source.require_fit(options)
        from .job import run

        status = run(source, options)
    click.get_current_context().exit(status)
