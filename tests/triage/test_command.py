import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opassay.data.run_file import read_run
from tests.corpus import graphs

FOLDER = graphs.HERE / "onnx/ort_deep_matmul_transpose_vector"
SAMPLE = Path(__file__).parents[1] / "data/samples/reproducer-format-1"
CASES = """
import os
import torch
import opassay as oa
from onnx import parser

def tail(x, scale):
    y = x.sin() * scale
    if len(x) > 16 and not os.path.exists("mended"):
        y[len(x) // 16 * 16 :] = 0
    return y

@oa.case(tail, inputs=lambda: (torch.randn(77, 40), 2.0), gradients=False)
def scaled_sine(x, scale):
    return x.sin() * scale

def any_negation(model):
    for node in model.graph.node:
        node.op_type = "Identity" if node.op_type == "Neg" else node.op_type

@oa.fusion_case(any_negation, backends=["onnxruntime"], near_misses=0)
def negation():
    header = '<ir_version: 10, opset_import: ["": 20]>'
    return header + "g (float[8] x) => (float[8] y) { a = Sin(x) b = Neg(a) y = Exp(b) }"
"""


def triaged(folder):
    return [finding for finding in read_run(folder).findings if finding.check == "triage"]


@pytest.fixture
def checked(cli, backend, tmp_path, monkeypatch):
    """A stored run of a model that fails."""
    backend("onnxruntime")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FOLDER, "my model")
    assert cli("check", "my model/model.onnx", "--inputs", "my model/inputs.npz", "--out", "run").exit_code == 1
    return tmp_path / "run"


def test_a_model_and_its_stored_run_get_the_same_answer(cli, checked):
    result = cli("triage", "my model/model.onnx", "--inputs", "my model/inputs.npz")
    assert result.exit_code == 1
    assert 'disabled_optimizers=["MatmulTransposeFusion"]' in result.output
    assert "python opassay-out/triage/repro/my_model_1/repro.py" in result.output
    assert cli("triage", checked, "--out", checked).exit_code == 1
    (direct,), (stored,) = triaged(Path("opassay-out/triage")), triaged(checked)
    assert (direct.message, direct.variant) == (stored.message, stored.variant)
    assert [finding.check for finding in read_run(checked).findings] == ["accuracy", "triage"]


def test_a_run_that_cannot_be_repeated_says_so(cli, checked, tmp_path):
    shutil.move("my model", "elsewhere")
    result = cli("triage", checked / "run.json")
    assert (result.exit_code, "does not exist" in result.output) == (2, True)
    document = json.loads((checked / "run.json").read_text())
    document["findings"][0]["evidence"]["replay"] = "touch executed"
    (checked / "run.json").write_text(json.dumps(document))
    result = cli("triage", checked)
    assert (result.exit_code, "not a command that triage knows" in result.output) == (2, True)
    assert not (tmp_path / "executed").exists()


def test_a_failure_that_is_gone_is_inconclusive(cli, checked):
    shutil.rmtree("my model")
    shutil.copytree(graphs.HERE / "onnx/ok_layernorm", "my model")
    assert cli("triage", checked, "--out", "out").exit_code == 0
    assert [finding.status for finding in triaged(Path("out"))] == ["inconclusive"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["absent.onnx"], "does not exist"),
        (["cases.py"], "opassay run cases.py --out"),
        ([Path(__file__).parents[1] / "data/samples/run-format-1.json", "--dtype", "fp16"], "Leave --dtype out"),
        (["a.onnx", "--against", "b.onnx", "--passes", "glu"], "Give one of them"),
        ([FOLDER / "model.onnx", "--passes", "nonesuch"], "There is no pass"),
        ([FOLDER / "case.json"], "not a readable run"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, arguments, text):
    monkeypatch.chdir(tmp_path)
    result = cli("triage", *arguments)
    assert (result.exit_code, text in result.output) == (2, True), result.output
    assert not list(tmp_path.iterdir())


def run_reproducer(folder):
    """In this process, as pytest would."""
    import runpy

    (file,) = folder.glob("test_*.py")
    (test,) = (value for name, value in runpy.run_path(str(file)).items() if name.startswith("test_"))
    test()


def test_the_failures_of_a_suite(cli, backend, tmp_path, monkeypatch):
    backend("onnxruntime")
    monkeypatch.chdir(tmp_path)
    Path("suite_to_triage.py").write_text(CASES)
    assert cli("run", "suite_to_triage.py", "--repeats", "0", "--out", "run").exit_code == 1
    assert cli("triage", "run", "--out", "out").exit_code == 1
    found = {(finding.case, finding.evidence["explains"]): finding.evidence for finding in triaged(Path("out"))}
    rewrite, kernel = found["negation", "accuracy"], found["scaled_sine", "accuracy"]
    assert (rewrite["nodes"], rewrite["passes"]) == (["b"], ["any_negation"])
    assert (kernel["cause"], kernel["pattern"], kernel["smallest"]) == (
        "boundary",
        ["the last 13 of 77 rows"],
        [[17, 1]],
    )
    with pytest.raises(AssertionError, match="the budget"):
        run_reproducer(Path("out", kernel["repro"]))
    Path("mended").touch()
    run_reproducer(Path("out", kernel["repro"]))


def test_the_triage_of_a_stored_known_failure_is_known_too(cli, checked):
    entry = 'case = "*"\ncheck = "accuracy"\nmessage = "x the budget"\nreason = "It is reported."'
    Path("pyproject.toml").write_text(f"[[tool.opassay.known-failures]]\n{entry}")
    assert cli("triage", "run", "--out", "out").exit_code == 0
    assert [finding.evidence["known"]["state"] for finding in triaged(Path("out"))] == ["failing"]


def test_a_stored_reproducer_of_format_1_still_runs():
    with pytest.raises(AssertionError, match="the budget"):
        run_reproducer(SAMPLE / "repro/scaled_sine_tail_fp32_1")


@pytest.mark.nightly
def test_reproducers_of_the_other_checks_fail_under_pytest(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("others.py").write_text(OTHERS)
    assert cli("run", "others.py", "--out", "run").exit_code == 1
    assert cli("triage", "run", "--out", "out").exit_code == 1
    found = {(f.variant["candidate"], f.evidence["explains"]): f.evidence for f in triaged(Path("out"))}
    assert {key: evidence["cause"] for key, evidence in found.items()} == {
        ("noisy", "stability"): "nondeterminism",
        ("crashing", "accuracy"): "crash",
        ("wrong_backward", "gradients"): "wrong_formula",
        ("one_too_many", "memory"): "boundary",
        ("squared", "precision"): "overflow",
    }
    for evidence in found.values():
        command = [sys.executable, "-m", *evidence["reproduce"].split()]
        assert b"1 failed" in subprocess.run(command, capture_output=True).stdout, evidence


OTHERS = """
import ctypes
import torch
import opassay as oa

def noisy(x):
    return x.sin() * (1 + 2.0**-23 * torch.randint(2, x.shape))

def crashing(x):
    ctypes.string_at(0)

class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].cos()

def wrong_backward(x):
    return Sine.apply(x)

def one_too_many(x):
    y = torch.empty(x.shape)
    y.copy_(x.detach().sin())
    ctypes.memset(y.data_ptr() + y.nbytes, 1, 4)
    return y

@oa.case(noisy, crashing, wrong_backward, one_too_many, inputs=lambda: torch.randn(20, 8))
def sine(x):
    return x.sin()

def squared(x):
    return x * x

@oa.case(squared, inputs=lambda: torch.randn(20, 8) * 200, dtypes=["fp16"], gradients=False)
def square(x):
    return x * x
"""
