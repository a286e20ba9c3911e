import numpy as np
import pytest
import torch

import opassay as oa
from opassay.data.model_file import Model
from opassay.data.run_file import read_run
from opassay_kernels.glu.reference import glu
from opassay_kernels.rope.reference import rope
from opassay_suites import glu as glu_suite
from opassay_suites import rope as rope_suite
from tests.corpus.node_tests import truth

PAIRS = [
    (getattr(suite, name.removesuffix("_graph")), case)
    for suite in (rope_suite, glu_suite)
    for name, case in vars(suite).items()
    if name.endswith("_graph")
]


def test_the_suite_passes(cli, tmp_path):
    result = cli("run", "--strict", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert {finding.case for finding in read_run(tmp_path).findings} == {case.name for pair in PAIRS for case in pair}


@pytest.mark.parametrize(("kernel", "graph"), PAIRS, ids=lambda case: case.name)
def test_each_graph_computes_its_reference(kernel, graph):
    feeds = graph.inputs()
    expected = kernel(*(torch.from_numpy(x).double() for x in feeds.values()))
    np.testing.assert_allclose(truth(Model(None, graph.model()), feeds)[0], expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(("layout", "expected"), [("half", [-3, 2, 1, 4, 5]), ("interleaved", [-2, 1, 3, 4, 5])])
def test_rope_by_hand(layout, expected):
    x, cos, sin = torch.arange(1.0, 6), torch.tensor([0.0, 1]), torch.tensor([1.0, 0])
    assert rope(x, cos, sin, layout, rotary_dim=4).tolist() == expected


@pytest.mark.parametrize(
    ("activation", "x", "expected"),
    [
        ("silu", [1, 2], 1.462117),
        ("gelu", [1, 2], 1.682689),
        ("gelu_tanh", [1, 2], 1.682384),
        ("gpt_oss", [1, 2], 2.537387),
        ("gpt_oss", [10, 10], 55.999625),
        ("gpt_oss", [10, -10], -41.999719),
    ],
)
def test_glu_by_hand(activation, x, expected):
    x = torch.tensor(x, dtype=torch.float64)
    assert glu(x, activation).item() == glu(x.flip(0), activation, "second").item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("case", "planted"),
    [
        (rope_suite.rope_llama, lambda x, cos, sin: rope(x, cos, -sin)),
        (rope_suite.rope_gpt_oss, lambda x, cos, sin: rope(x, cos, sin, "interleaved")),
        (rope_suite.rope_flux, lambda x, cos, sin: rope(x, sin, cos, "interleaved")),
        (glu_suite.swiglu, lambda x: glu(x, gate="second")),
        (glu_suite.geglu_tanh, lambda x: glu(x, "gelu")),
        (glu_suite.glu_gpt_oss, lambda x: glu(x.clamp(min=-7), "gpt_oss")),
    ],
)
def test_the_suite_inputs_expose_planted_faults(case, planted):
    args = [x.half() for x in case.inputs[0]()]
    assert oa.check(planted, case.reference, *args, domains=case.domains).status == "fail"
