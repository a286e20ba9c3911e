"""The parts of examples/flux that need no model."""

import json
import math
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from examples.flux import likeness, source
from examples.flux.cli import main
from examples.flux.exporting import cached_path, keep_sinusoids_in_fp32
from examples.flux.families import FLUX1, KLEIN, tapped_layers
from examples.flux.weights import share_weights
from opassay.data.model_file import load_model

ROOT = Path(__file__).parents[2]
IMAGES = np.random.default_rng(0).uniform(0.2, 0.8, (2, 32, 32, 3)).astype(np.float32)
needs_models = pytest.mark.skipif(not find_spec("diffusers"), reason="It needs the `models` extra.")


def judged(images, references=IMAGES, drifts=(0.001, 0.002)):
    return likeness.judge(images, references, drifts, "fp16", likeness.TARGETS["fp16"])


def with_second(image):
    return np.stack([IMAGES[0], image])


def test_the_measures_agree_with_their_formulas():
    dark, light = np.full((16, 16, 3), 0.25), np.full((16, 16, 3), 0.35)
    assert likeness.psnr(light, dark) == pytest.approx(20) and likeness.psnr(dark, dark) == math.inf
    assert likeness.ssim(light, dark) == pytest.approx((2 * 0.25 * 0.35 + 1e-4) / (0.25**2 + 0.35**2 + 1e-4))
    assert likeness.ssim(IMAGES[0], IMAGES[0]) == pytest.approx(1) and likeness.ssim(1 - IMAGES[0], IMAGES[0]) < -0.9
    assert likeness.drift(with_second(IMAGES[1] * 1.1), IMAGES) == pytest.approx(0.1, 1e-4)


def test_each_figure_can_fail_by_itself_and_the_worst_image_counts():
    assert judged(IMAGES + 0.001)[0] == "pass"
    smooth = np.broadcast_to(np.linspace(0.1, 0.9, 256)[:, None, None], (1, 256, 32, 3))
    grainy = smooth + np.random.default_rng(1).normal(0, 0.01, smooth.shape)
    for word, (status, message, _) in {
        "PSNR": judged(with_second(IMAGES[1] + 0.03)),
        "SSIM": judged(grainy, smooth),
        "drift": judged(IMAGES, drifts=[0.05, 0.01]),
    }.items():
        assert status == "fail" and [each for each in ("PSNR", "SSIM", "drift") if each in message] == [word]


def test_nan_fails_and_a_blank_reference_proves_nothing():
    broken = IMAGES.copy()
    broken[1, 3, 3, 0] = np.nan
    assert judged(broken)[0] == judged(IMAGES, broken)[0] == "fail"
    assert judged(IMAGES, drifts=[0.0, math.nan])[1].endswith("from step 2 on.")
    assert judged(IMAGES * 0, IMAGES * 0)[0] == "inconclusive"


def test_klein_is_read_at_the_published_layers():
    assert (tapped_layers(36), tapped_layers(4)) == ((9, 18, 27), (1, 2, 3))


def test_only_the_sinusoids_of_the_named_inputs_are_marked():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[1] t, float[1] f, float[1] position) => (float[1] y) {
            rate = Exp(f)  angle = Mul(t, rate)  wave = Cos(angle)  table = Sin(position)  y = Mul(wave, table) }""")
    keep_sinusoids_in_fp32(model.graph, {"t"})
    assert [node.output[0] for node in model.graph.node if node.metadata_props] == ["rate", "angle", "wave"]


@pytest.mark.parametrize("factor", [1, 2])
def test_weights_are_shared_only_if_they_are_the_same(onnx_file, factor):
    paths = []
    for name, value in (("a.onnx", 1), ("b.onnx", factor)):
        w = np.full(999, value, np.float32)
        paths.append(path := onnx_file("g (float[999] x) => (float[999] y) { y = Mul(x, w) }", name, w=w))
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{name}.data")
    share_weights(paths[1], paths[0])
    fused = load_model(paths[1])
    assert (fused.array(fused.proto.graph.initializer[0]) == factor).all()
    assert len(list(paths[0].parent.glob("*.data"))) == factor


def outline(folder, family=KLEIN):
    """A folder that passes the first look, and holds no model."""
    index = {"_class_name": family.pipeline, "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]}
    files = {"model_index.json": json.dumps(index)} | {f"{name}/tokenizer.json": "{}" for name in family.tokenizers}
    for stage in family.stages:
        files |= {f"{stage.name}/config.json": "{}", f"{stage.name}/model.safetensors": "weights"}
    return changed(folder, files)


def changed(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    return folder


@needs_models
@pytest.mark.parametrize(
    ("files", "arguments", "said"),
    [
        ({"model_index.json": None}, [], "has no model_index.json"),
        ({"model_index.json": "{"}, [], "Cannot load"),
        ({"model_index.json": "[1]"}, [], "Cannot load"),
        ({"model_index.json": '{"_class_name": ["mine", "Pipeline"]}'}, [], "Give a FluxPipeline or"),
        ({"model_index.json": '{"_class_name": "FluxPipeline"}'}, [], "scheduler"),
        ({"vae/model.safetensors": None, "vae/model.bin": "pickle"}, [], "a pickle is never opened"),
        ({"vae/model.safetensors.index.json": '{"weight_map": {"w": "w.bin"}}'}, [], "'w.bin', which may be a pickle"),
        ({"text_encoder/config.json": '{"transformers_weights": "adapter_model.bin"}'}, [], "may be a pickle"),
        ({"text_encoder/adapter_config.json": "{}"}, [], "adapter"),
        ({"vae/model.safetensors": "version https://git-lfs.github.com/spec/v1"}, [], "git lfs pull"),
        ({"transformer/config.json": None}, [], "does not exist"),
        ({"tokenizer/tokenizer.json": None}, [], "no vocabulary"),
        ({}, ["--image-width", "100"], "multiple of 16"),
        ({}, ["--prompt2", "a dog"], "one text encoder"),
        ({}, ["--exhaustive-tune"], "MIGraphX"),
        ({}, ["--passes", "rop"], "There is no pass 'rop'"),
        ({}, ["--passes", "onnx-to-zhigh"], "Leave it out"),
        ({}, ["--guidance-scale", "nan"], "NaN"),
        ({}, ["--hf-model", "./nowhere"], "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, files, arguments, said):
    folder = changed(outline(tmp_path / "flux"), files)
    result = CliRunner().invoke(main, ["--hf-model", str(folder), "--output-dir", str(tmp_path / "out"), *arguments])
    assert result.exit_code == 2 and said in result.output and not (tmp_path / "out").exists(), result.output


@needs_models
def test_a_hub_name_fetches_no_pickle_and_no_weights_of_another_kind_of_model(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    extras = {"flux1-dev.safetensors": "all in one", "vae/model.bin": "pickle", "vae/custom.py": "code"}
    hub = changed(outline(tmp_path / "hub", FLUX1), extras)
    held = {str(file.relative_to(hub)): file.read_text() for file in hub.rglob("*.*")}

    def download(name, allow_patterns, local_dir):
        return changed(
            local_dir, {each: held[each] for each in filter_repo_objects(held, allow_patterns=allow_patterns)}
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    found = source.find("owner/flux", tmp_path / "here")
    assert (found.name, found.family) == ("flux", FLUX1)
    assert {each for each in held if not (found.folder / each).exists()} == set(extras)
    held["model_index.json"] = '{"_class_name": "StableDiffusionPipeline"}'
    with pytest.raises(ValueError, match="holds a StableDiffusionPipeline"):
        source.find("owner/other", tmp_path / "there")
    assert [file.name for file in (tmp_path / "there").iterdir()] == ["model_index.json"]


@needs_models
def test_other_weights_or_shapes_are_exported_anew(tmp_path):
    found = source.find(str(outline(tmp_path)), None)

    def path(x):
        return cached_path(found, KLEIN.stages[-1], {"z": x}, tmp_path)

    first = path(np.zeros(4))
    assert path(np.ones(4)) == first != path(np.zeros(5))
    changed(tmp_path, {"vae/model.safetensors": "other weights"})
    assert path(np.zeros(4)) != first


def test_help_and_a_missing_extra_need_no_torch():
    def run(*arguments):
        code = "import sys, runpy; sys.modules.update(torch=None, diffusers=None); runpy.run_module('examples.flux')"
        return subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)

    assert "--seed" in run("--help").stdout
    missing = run("--hf-model", ".")
    assert missing.returncode == 2 and 'pip install ".[cpu,models]"' in missing.stderr


def test_no_file_imports_the_model_libraries_at_its_top():
    """`opassay run examples` imports these files, with or without that extra."""
    lines = [line for file in (ROOT / "examples/flux").glob("*.py") for line in file.read_text().splitlines()]
    libraries = ("diffusers", "transformers", "tokenizers", "huggingface_hub")
    assert not [line for line in lines if line.startswith(("import", "from")) and line.split()[1].startswith(libraries)]
