import numpy as np
import onnx
import pytest

from opassay.data.passes import chosen_passes
from opassay_fusions import activation_scaling, glu, rope, rope_tables_fp32
from opassay_suites.graphs import count
from tests.corpus.fusions import EXPORTS, HERE, MODELS, on_onnxruntime, text_inputs
from tests.corpus.graphs import check


def fused(path, folder, names=None):
    model = onnx.load(path)
    for each, options in chosen_passes(names):
        model, account = each.accounted(model, **options)
        assert each.name == "shape-chains" or not account.refused
        assert each(model) == model
    onnx.save(model, folder / "fused.onnx")
    return model, folder / "fused.onnx"


@pytest.mark.parametrize("name", MODELS)
def test_every_rope_and_glu_of_the_tiny_models_is_fused(name, backend, tmp_path):
    original, inputs = HERE / "models" / name / "model.onnx", HERE / "models" / name / "inputs.npz"
    model, path = fused(original, tmp_path)
    assert (count(model, "RotaryEmbedding"), count(model, "Glu")) == MODELS[name]
    for runtime in ("onnxruntime", "torch"):
        (accuracy,) = check(path, backend(runtime), inputs, original)
        assert accuracy.status == "pass", accuracy
    assert sum(accuracy.evidence.get("kernels", {}).values()) == sum(MODELS[name])


@pytest.mark.parametrize("original", EXPORTS, ids=lambda path: path.stem)
def test_other_architectures_and_exporters_at_other_shapes(original, backend, tmp_path):
    model, path = fused(original, tmp_path)
    assert (count(model, "RotaryEmbedding"), count(model, "Glu")) == EXPORTS[original]
    scaled = activation_scaling(model)
    for batch, length in ((1, 1), (2, 7)):
        feeds = text_inputs(batch, length, 5)
        (before,) = on_onnxruntime(onnx.load(original), feeds)
        for each in (model, scaled):
            np.testing.assert_allclose(on_onnxruntime(each, feeds)[0], before, atol=1e-4)
    assert check(path, backend("torch"), feeds, original)[0].status == "pass"


def test_fp16_at_far_positions_needs_the_tables_kept_in_fp32(backend, tmp_path):
    def precision(names):
        _, path = fused(HERE / "exports/llama_dynamo.onnx", tmp_path, names)
        return check(path, backend("torch"), text_inputs(1, 48, 2000), dtype="fp16")[1]

    assert [precision(names).status for names in ("rope", "rope,rope-tables-fp32")] == ["fail", "pass"]


def test_glu_is_lost_if_scaling_comes_first():
    model = onnx.load(HERE / "models/flux2/model.onnx")
    assert count(activation_scaling(glu(model)), "Glu") == 3
    assert count(glu(activation_scaling(model)), "Glu") == 0
    order = [each.name for each, _ in chosen_passes("activation-scaling,rope-tables-fp32,rope,glu")]
    assert order == ["glu", "rope", "rope-tables-fp32", "activation-scaling"]


def test_no_table_is_marked_before_a_rope_is_formed():
    model = onnx.load(HERE / "models/flux/model.onnx")
    assert rope_tables_fp32(model) == model
    assert rope_tables_fp32(rope(model)) != rope(model)
