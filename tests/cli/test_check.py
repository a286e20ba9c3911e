import json
import pickle
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

from opassay.data.run_file import read_run
from opassay.data.tensor_files import read_sources
from tests.corpus.graphs import FORMATS, HERE

MODEL = FORMATS / "model.onnx"
DATA_SET = FORMATS / "test_data_set_0"
INPUTS = read_sources([str(DATA_SET)], "input", ["x", "ids"])[""][0]
OUTPUTS = read_sources([str(DATA_SET)], "output", ["probs", "label"])[""][0]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, ids = INPUTS["x"], INPUTS["ids"]
    np.savez("named.npz", **INPUTS)
    np.savez("positional.npz", x, ids)
    np.savez("lossless.npz", x=np.asfortranarray(x, ">f8"), ids=ids.astype(np.int32))
    np.save("x.npy", x)
    np.save("ids.npy", ids)
    save_file(dict(INPUTS), "inputs.safetensors")
    np.savez("outputs.npz", **OUTPUTS)
    np.savez("wrong.npz", probs=OUTPUTS["probs"] * 1.0001, label=OUTPUTS["label"])
    np.savez("short.npz", probs=OUTPUTS["probs"][:1], label=OUTPUTS["label"])
    np.savez("misnamed.npz", x=x, tokens=ids)
    np.savez("misshapen.npz", x=x[..., :7], ids=ids)
    np.savez("lossy.npz", x=x.astype(np.float64) / 3, ids=ids)
    np.savez("fractions.npz", x=x, ids=ids + 0.5)
    np.savez("far.npz", x=x, ids=ids + 1000)
    np.savez("objects.npz", x=np.array([{}]), ids=ids)
    contents = {
        "empty.onnx": b"",
        "cut.onnx": MODEL.read_bytes()[:400],
        "page.onnx": b"<!DOCTYPE html><html>Not found</html>",
        "lfs.onnx": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n",
        "cut.npz": (tmp_path / "named.npz").read_bytes()[:300],
        "cut.safetensors": (tmp_path / "inputs.safetensors").read_bytes()[:-9],
        "cut.json": b'[{"x": ',
        "inputs.pt": pickle.dumps(INPUTS),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    "inputs",
    [
        ["named.npz"],
        ["positional.npz"],
        ["lossless.npz"],
        ["inputs.safetensors"],
        ["x.npy", "ids.npy"],
        ["ids=ids.npy", "x=named.npz"],
        ["."],
        [DATA_SET],
    ],
    ids=str,
)
def test_every_format_gives_the_inputs_that_produced_the_stored_outputs(cli, inputs):
    options = [word for source in inputs for word in ("--inputs", source)]
    result = cli("check", MODEL, *options, "--outputs", "outputs.npz", "--strict")
    assert result.exit_code == 0, result.output
    assert ("without loss" in result.output) == (inputs == ["lossless.npz"])


def test_polygraphy_files_are_judged_in_every_iteration(cli, tmp_path):
    inputs, outputs = FORMATS / "polygraphy/inputs.json", FORMATS / "polygraphy/outputs.json"
    assert cli("check", MODEL, "--inputs", inputs, "--outputs", outputs, "--strict").exit_code == 0
    document = json.loads(outputs.read_text())
    first = document["lst"][0][1][0]
    document["lst"].append(["trt-runner", [first, first]])
    (tmp_path / "two.json").write_text(json.dumps(document))
    result = cli("check", MODEL, "--inputs", inputs, "--outputs", "two.json", "--out", "out")
    assert result.exit_code == 1
    assert [finding.status for finding in read_run(tmp_path / "out").findings] == ["pass", "fail"]
    assert "number 2" in result.output


def test_a_data_set_holds_its_own_inputs(cli):
    assert cli("check", MODEL, "--outputs", DATA_SET, "--strict").exit_code == 0


def test_a_failure_can_be_replayed(cli, tmp_path):
    result = cli("check", MODEL, "--inputs", "named.npz", "--outputs", "wrong.npz", "--out", "out")
    (finding,) = read_run(tmp_path / "out").findings
    again = cli(*shlex.split(finding.evidence["replay"])[1:])
    assert result.exit_code == again.exit_code == 1
    assert finding.message in again.output


def test_run_json_follows_the_contract(cli, tmp_path):
    assert cli("check", HERE / "models/roberta/model.onnx", "--shape", "input_ids=3x7", "--out", "a/b").exit_code == 0
    document = json.loads((tmp_path / "a/b/run.json").read_text())
    assert document["format"] == 1
    assert {"commit", "device", "versions"} <= set(document["environment"])
    (finding,) = document["findings"]
    assert (finding["case"], finding["check"], finding["status"]) == ("roberta", "accuracy", "pass")
    assert finding["evidence"]["shapes"] == {"input_ids": [3, 7], "attention_mask": [3, 7]}


def test_inconclusive_fails_only_under_strict(cli):
    folder = HERE / "onnx/ok_long_sum_cancels"
    arguments = ("check", folder / "model.onnx", "--inputs", folder / "inputs.npz")
    assert "INCONCLUSIVE" in cli(*arguments).output
    assert (cli(*arguments).exit_code, cli(*arguments, "--strict").exit_code) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("absent.onnx", "does not exist"),
        (".", "is a folder"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "truncated"),
        ("page.onnx", "not an ONNX model"),
        ("named.npz", "not an ONNX model"),
        ("lfs.onnx", "git lfs pull"),
        ("M --against lfs.onnx", "git lfs pull"),
        ("M --against ROBERTA", "same names"),
        ("M --inputs absent.npz", "does not exist"),
        ("M --inputs cut.npz", "truncated"),
        ("M --inputs cut.safetensors", "truncated"),
        ("M --inputs cut.json", "truncated"),
        ("M --inputs objects.npz", "not unpickled"),
        ("M --inputs inputs.pt", "is a pickle"),
        ("M --inputs x.npy", "no input named 'ids'"),
        ("M --inputs misnamed.npz", "holds 'x', 'tokens'"),
        ("M --inputs misshapen.npz", "takes [batch, 3, 8]"),
        ("M --inputs lossy.npz", "astype('float32')"),
        ("M --inputs fractions.npz", "astype('int64')"),
        ("M --inputs far.npz", "out of range"),
        ("M --inputs named.npz --outputs short.npz", "should have [2, 3, 4]"),
        ("M --inputs named.npz --shape x=1x3x8", "disagrees"),
        ("M --outputs outputs.npz", "Add --inputs"),
        ("M --shape x", "NAME=1x128"),
        ("M --shape y=1", "Its inputs are: x [batch, 3, 8]"),
        ("M --shape x=1x4x8", "takes [batch, 3, 8]"),
        ("M --shape x=10000000000000x3x8", "smaller --shape"),
        ("ROBERTA --shape input_ids=1x1000000", "smaller --shape"),
        ("M --backend abacus", "Choose from"),
        ("M --out named.npz", "writable folder"),
    ],
)
def test_bad_input_gets_exit_2_and_one_message(cli, arguments, text):
    names = {"M": MODEL, "ROBERTA": HERE / "models/roberta/model.onnx"}
    result = cli("check", *(names.get(word, word) for word in arguments.split()))
    assert result.exit_code == 2
    (line,) = (line for line in result.output.splitlines() if not line.startswith("..."))
    assert line.startswith("error: ") and text in line
