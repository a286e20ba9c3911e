"""examples/flux on its small pipelines. An export takes many seconds, so most of this runs at night."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from benchmarks import flux as scorecard
from examples.flux import graphs, likeness, small
from examples.flux.cli import PROMPT, main
from examples.flux.exporting import module_of
from examples.flux.options import Options
from examples.flux.pipeline import generate
from examples.flux.source import find
from opassay import UsageError
from opassay.data.run_file import read_run
from opassay_fusions import glu

pytestmark = pytest.mark.skipif(not find_spec("diffusers"), reason="It needs the `models` extra.")

HERE = Path(__file__).parents[2] / "examples/flux"
REFERENCES = {"flux1": HERE / "reference.png", "klein": HERE / "reference-klein.png"}
SIZES = list(map(str, scorecard.SIZES))
TINY = ["--image-height", "32", "--image-width", "48", "--denoising-steps", "3", "--max-sequence-length", "16"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("flux")

    def get(family):
        if not (root / family).exists():
            small.build(family, root / family)
        return root / family

    return get


def levels_apart(image, other):
    """Another processor may round a pixel the other way, which is one level of 255."""
    return np.abs(np.asarray(image, int) - np.asarray(other, int)).max()


def by_diffusers(folder, height, width, steps, length, seed=0, **more):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, use_safetensors=True)
    sizes = {"height": height, "width": width, "num_inference_steps": steps, "max_sequence_length": length}
    more |= {} if isinstance(pipeline, diffusers.FluxPipeline) else {"text_encoder_out_layers": (1, 2, 3)}
    return pipeline(prompt=PROMPT, guidance_scale=3.5, generator=torch.Generator().manual_seed(seed), **sizes, **more)[
        0
    ]


def example(folder, out, *arguments):
    places = ["--hf-model", folder, "--compile-dir", folder.parent / "graphs", "--output-dir", out]
    return CliRunner().invoke(main, list(map(str, [*places, *TINY, *arguments])), catch_exceptions=False)


@pytest.mark.parametrize("family", REFERENCES)
def test_the_modules_that_are_exported_give_the_reference_image(folders, family):
    source, modules = find(str(folders(family)), None), {}

    def eagerly(stage, feeds):
        if stage.name not in modules:
            modules[stage.name] = module_of(source, stage, list(feeds))
        return [y.numpy() for y in modules[stage.name](*map(torch.from_numpy, feeds.values()))]

    def image(*arguments):
        values = main.make_context("flux", ["--hf-model", "", *SIZES, *arguments]).params
        del values["exhaustive_tune"]
        return likeness.pixels(generate(source, Options(**values), eagerly, lambda step: None).images[0])

    reference = Image.open(REFERENCES[family])
    assert levels_apart(image(), reference) <= 1
    assert levels_apart(image("--position-offset", "4000"), reference) <= 1  # RoPE sees only differences.
    assert levels_apart(image("--prompt", "A dog"), reference) > 10


def test_weights_that_are_missing_or_damaged_are_not_left_random(folders, tmp_path):
    from safetensors.torch import load_file, save_file

    source = find(str(shutil.copytree(folders("klein"), tmp_path / "klein")), None)
    for stage in source.family.stages:
        (file,) = (source.folder / stage.name).glob("*.safetensors")
        weights = {name: x.clone() for name, x in load_file(file).items()}
        save_file({name: x for name, x in weights.items() if "norm" not in name}, file)
        with pytest.raises(UsageError, match=r"lacks \d+ of its weights"):
            source.load(stage)
        file.write_bytes(file.read_bytes()[:1000])
        with pytest.raises(UsageError, match="Cannot load"):
            source.load(stage)


@pytest.mark.nightly
def test_the_commands_of_the_readme_do_what_it_says(tmp_path):
    """All but those that install, or download. A comment gives any exit status other than 0."""
    shutil.copytree(HERE, tmp_path / "examples/flux")
    blocks = re.findall(r"```sh\n(.*?)```", (HERE / "README.md").read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    for line in lines:
        if not re.search("venv|pip install|black-forest-labs", line):
            done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == int("exits with 1" in line) and "Traceback" not in done.stderr, done
    out = tmp_path / "opassay-out"
    for family, name in (("flux1", "flux"), ("klein", "klein")):
        image = Image.open(out / name / "fp32.png")
        assert levels_apart(image, Image.open(REFERENCES[family])) <= 1 and image.text["Comment"] == small.WARNING
        assert levels_apart(image, by_diffusers(out / f"small-{family}", 256, 256, 8, 64)[0]) <= 1
        assert levels_apart(image, Image.open(out / name / "fp16.png")) > 0
        page = (out / name / "report.html").read_text()
        assert page.count("<img") == 3 and small.WARNING in page and "Drift from the reference" in page
    assert len(list(out.rglob("flux-graphs/**/*.data"))) == len(list(out.glob("flux-graphs/*/*"))) == 7
    assert "Triage:" in (out / "far/report.html").read_text()


@pytest.mark.nightly
@pytest.mark.parametrize("family", REFERENCES)
def test_rope_tables_in_fp16_are_red_and_named_and_the_pass_cures_them(family, tmp_path):
    rows = list(scorecard.rows(family, tmp_path))
    assert [row.met for row in rows] == [True] * 3, rows


@pytest.mark.nightly
def test_a_batch_with_real_guidance_in_bf16_and_timed(folders, tmp_path):
    """FLUX.2 klein base is not distilled, so it calls the encoder and the transformer for an empty prompt too."""
    folder = shutil.copytree(folders("klein"), tmp_path / "base")
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace('"is_distilled": true', '"is_distilled": false'))
    result = example(folder, tmp_path / "out", "--batch-size", 2, "--seed", 5, "--bf16", "--benchmark-runs", 2)
    assert result.exit_code in (0, 1) and "3 of its 6 calls" in result.output, result.output
    for i, image in enumerate(by_diffusers(folder, 32, 48, 3, 16, 5, num_images_per_prompt=2), 1):
        assert levels_apart(Image.open(tmp_path / f"out/fp32-0{i}.png"), image) <= 1
    found = read_run(tmp_path / "out").findings
    assert [f.status for f in found if f.check in ("accuracy", "speed")] == ["pass"] * 7
    assert [f.variant["dtype"] for f in found if f.check == "image"] == ["bf16"]


@pytest.mark.nightly
def test_an_overflow_shows_in_the_image_and_a_wrong_pass_leaves_none(folders, tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(folders("klein"), tmp_path / "loud")
    (file,) = folder.glob("transformer/*.safetensors")
    weights = {name: x * (1e5 if "ff.linear_out" in name else 1) for name, x in load_file(file).items()}
    save_file(weights, file)
    result = example(folder, tmp_path / "out", "--fp16")
    failed = {f.check: f for f in read_run(tmp_path / "out").findings if f.status == "fail"}
    assert result.exit_code == 1 and set(failed) == {"precision", "image"}, result.output
    assert failed["precision"].evidence["overflows"]

    def wrong(model):
        next(node for node in model.graph if node.op_type == "Add").op_type = "Sub"
        return glu.run(model)

    monkeypatch.setattr("opassay_fusions.glu", replace(glu, run=wrong))
    result = example(folder, tmp_path / "out", "--fp16")
    assert result.exit_code == 1 and "exporting" not in result.output and not list(tmp_path.glob("out/*.png"))
    assert "no image was made" in read_run(tmp_path / "out").environment["aborted"]


@pytest.mark.nightly
def test_an_interrupted_run_is_marked_as_aborted(folders, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(graphs, "share_weights", interrupt)
    assert example(folders("klein"), tmp_path).exit_code == 130
    assert read_run(tmp_path).findings[-1].status == "error"
