"""examples/flux on its small seeded pipelines: the fp16 image, and RoPE's tables in fp16 at far positions."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks import commands
from benchmarks.rows import Row
from opassay.data.run_file import read_run

FAMILIES = {"flux1": "FLUX.1", "klein": "FLUX.2 klein"}
SIZES = ["--image-height", 256, "--image-width", 256, "--denoising-steps", 8, "--max-sequence-length", 64]
OFFSET = 4000
FAR, UNGUARDED = ["--position-offset", OFFSET], ["--passes", "glu,rope,shape-chains"]


def module(name, *arguments):
    command = [sys.executable, "-m", name, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        raise RuntimeError(done.stdout + done.stderr)
    return done.returncode


def example(folder, name, *arguments):
    places = ["--hf-model", folder / "small", "--compile-dir", folder / "graphs", "--output-dir", folder / name]
    return module("examples.flux", *places, *SIZES, "--fp16", *arguments), read_run(folder / name).findings


def table_nodes(path):
    """Those that lead to the cosines or sines of a RoPE, found without the pass or triage."""
    nodes = onnx.load(path, load_external_data=False).graph.node
    wanted, names = {name for node in nodes if node.op_type == "RotaryEmbedding" for name in node.input[1:3]}, {}
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            names[node.name] = node.op_type
    return names, len(nodes)


def figures(findings):
    (image,) = (finding.evidence for finding in findings if finding.check == "image")
    (cosine,) = (f.evidence["cosine"] for f in findings if f.check == "precision" and f.case.endswith("transformer"))
    return {"cosine": cosine, "psnr": image["psnr"], "ssim": image["ssim"], "drift": max(image["drift"]["errors"])}


def words(findings):
    return "cosine {cosine:.6f}, PSNR {psnr:.1f} dB, SSIM {ssim:.4f}, drift {drift:.2g}".format(**figures(findings))


def green(status, findings):
    return status == 0 and all(finding.status == "pass" for finding in findings)


def rows(family, folder):
    title = f"Small seeded {FAMILIES[family]}"
    module("examples.flux.small", family, folder / "small")
    start = time.perf_counter()
    status, plain = example(folder, "plain")
    seconds = time.perf_counter() - start
    yield Row(
        f"{title}, prompt to PNG in fp32 and fp16",
        "every stage and the image pass",
        f"{sum(finding.status == 'pass' for finding in plain)} of {len(plain)} pass in {seconds:.0f} s; {words(plain)}",
        green(status, plain),
        details=figures(plain),
    )
    status, red = example(folder, "red", *FAR, *UNGUARDED)
    commands.timed("triage", folder / "red", "--out", folder / "red")
    causes = [f for f in read_run(folder / "red").findings if f.check == "triage" and f.status == "fail"]
    named = sorted({node for cause in causes for node in cause.evidence["nodes"]})
    failed = [(finding.case, finding.check) for finding in red if finding.status != "pass"]
    tables, total = table_nodes(next(folder.glob("graphs/small/transformer-*/transformer.glu*.onnx")))
    operators = {tables.get(node) for node in named}
    yield Row(
        f"{title}, RoPE's tables in fp16 at positions from {OFFSET:,}",
        "red, and triage names the tables' cosines and sines and no node outside the tables",
        f"exit status {status}; {words(red)}; triage names {len(named)} of {total} nodes, "
        f"{sum(node in tables for node in named)} of them in the tables",
        status == 1 and ("small/transformer", "precision") in failed and {"Cos", "Sin"} <= operators and all(operators),
        details=figures(red) | {"failed": failed, "nodes": named, "triage": [cause.message for cause in causes]},
    )
    status, cured = example(folder, "green", *FAR)
    yield Row(
        f"{title}, the same with `rope-tables-fp32`",
        "green",
        f"exit status {status}; {words(cured)}",
        green(status, cured),
        details=figures(cured),
    )


def measure():
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            yield from rows(family, Path(folder))
