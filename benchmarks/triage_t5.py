"""`opassay keep-fp32` on the flan-t5-small encoder, beside onnxconverter-common's automatic search."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

from benchmarks import commands
from benchmarks.pretrained import TEXT, Encoder, export_t5
from benchmarks.rows import Row
from opassay.checks.precision import row_cosines
from opassay.data.model_file import load_model
from opassay.data.run_file import read_run
from opassay.oracle.graph.emulation import Rounding, emulate

NAME = "google/flan-t5-small"
UNSEEN = [
    ["Answer the question: which is heavier, a kilogram of feathers or a pound of lead?", "yes"],
    ["def area(r): return 3.14159 * r ** 2  # What does this function compute?", "1 + 1 = 2; 12,345 * 678 = ?"],
    ["Traduis en anglais : Il pleut depuis trois jours sur la vallée.", "Wie spät ist es?", "!!! ??? ... ---"],
    [" ".join(["The ship left the harbour at dawn, and the gulls followed it far out to sea."] * 12)],
    ["Is this review positive or negative? The film was dull, slow and far too long.", "the the the the the the the"],
]


def tokens(texts, path):
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="np")
    feeds = {key: batch[key].astype(np.int64) for key in ("input_ids", "attention_mask")}
    np.savez(path, **feeds)
    return feeds


def export(folder, feeds):
    model = transformers.T5EncoderModel.from_pretrained(NAME, attn_implementation="eager", dtype=torch.float32)
    free = {0: "batch", 1: "sequence"}
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    options = {"input_names": list(feeds), "dynamic_shapes": (free, free), "verbose": False}
    torch.onnx.export(Encoder(model).eval(), arguments, **options).save(folder / "t5.onnx", external_data=True)
    return folder / "t5.onnx"


def cosine(converted, original, inputs):
    found, _ = commands.check(converted, "--against", original, "--dtype", "fp16", "--inputs", inputs)
    return found["precision"].evidence["cosine"], all(finding.status != "fail" for finding in found.values())


def by_kind(converted, original, feeds):
    """The cosines of the text's own tokens, and those of the padding, whose rows nobody reads."""
    (got,), (true,) = (emulate(load_model(path), feeds, Rounding()).values() for path in (converted, original))
    cosines = row_cosines(torch.from_numpy(got), torch.from_numpy(true)).numpy()
    real = feeds["attention_mask"].ravel() == 1
    return cosines[real], cosines[~real]


def peer(folder):
    """On an export with fixed sizes. Its conversion of the one with free sizes does not load."""
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    folder.mkdir()
    path, inputs = export_t5(folder)
    model = onnx.load(path)
    model.graph.ClearField("value_info")
    start, log = time.perf_counter(), io.StringIO()
    with contextlib.redirect_stdout(log):
        model = auto_convert_mixed_precision(model, dict(np.load(inputs)), rtol=0.01, atol=0.001, keep_io_types=True)
    seconds = time.perf_counter() - start
    onnx.save(model, folder / "peer.onnx")
    return seconds, log.getvalue().strip().splitlines()[-3:], cosine(folder / "peer.onnx", path, inputs)[0]


def measure():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        feeds = tokens(TEXT, folder / "seen.npz")
        path, half = export(folder, feeds), folder / "half.onnx"
        seconds = commands.timed("keep-fp32", path, "-o", half, "--inputs", folder / "seen.npz", "--out", folder)
        (finding,) = (finding for finding in read_run(folder).findings if finding.check == "precision")
        operators = [row["op"] for row in finding.evidence["reasons"]]
        total, products = len(onnx.load(path, load_external_data=False).graph.node), operators.count("MatMul")
        peer_seconds, said, peer_cosine = peer(folder / "peer")
        yield Row(
            "keep-fp32 on the flan-t5-small encoder",
            "under 60 s, at most 25% of the nodes and 3 MatMuls",
            f"{seconds:.0f} s; {len(operators)} of {total} nodes ({len(operators) / total:.0%}), {products} MatMuls; "
            f"cosine {finding.evidence['cosine']:.6f}",
            finding.status == "pass" and seconds < 60 and len(operators) <= total / 4 and products <= 3,
            f"onnxconverter-common takes {peer_seconds:.0f} s, and its model scores {peer_cosine:.3f} under rounding",
            {"peer_said": said},
        )
        found, kinds = [], []
        for texts in UNSEEN:
            kinds.append(by_kind(half, path, tokens(texts, folder / "unseen.npz")))
            found.append(cosine(half, path, folder / "unseen.npz"))
    real, padding = map(np.concatenate, zip(*kinds, strict=True))
    yield Row(
        f"Its result on {sum(map(len, UNSEEN))} texts that the search did not see, under `opassay check`",
        "cosine at least 0.999",
        f"lowest cosine {min(value for value, _ in found):.6f}; that of the {len(real)} real tokens is "
        f"{real.min():.6f}, and {(padding < 0.999).sum()} of the {len(padding)} rows of padding miss the target",
        all(passed for _, passed in found),
        details={"cosines": [value for value, _ in found]},
    )
