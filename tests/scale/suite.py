"""A small suite whose cases can be made to die or hang, and ways to run it."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil

from opassay.data.run_file import read_run

# A file in `traps` springs once, and `log` gets a line each time that a graph is made.
CASES = """
import ctypes, os, signal, time
from pathlib import Path
import psutil, torch
import opassay as oa
from opassay.data.cases import GraphCase
from neighbour import WRONG

TRAPS = Path({traps!r})

def sprung(name):
    try:
        (TRAPS / name).unlink()
    except FileNotFoundError:
        return False
    return True

def graph(name, body, size=64):
    def model():
        with (TRAPS / "log").open("a") as log:
            print(name, __file__, file=log)
        if sprung(f"kill-worker-{{name}}"):
            os.kill(os.getpid(), signal.SIGKILL)
        if sprung(f"kill-backend-{{name}}"):
            for child in psutil.Process().children():
                if child.environ().get("TMPDIR") != os.environ.get("TMPDIR"):
                    child.kill()
        if sprung(f"hang-{{name}}"):
            time.sleep(600)
        head = f'<ir_version: 9, opset_import: ["": 17]> g (float[{{size}}] x) => (float[{{size}}] y)'
        return f"{{head}} {{{{ {{body}} }}}}"
    return GraphCase(name, model, dtypes=["fp32", "fp16"])

first = graph("first", "y = Tanh(x)")
overflow = graph("overflow", "k = Constant<value_float=1e4>() a = Mul(x, k) b = Mul(a, a) y = Sqrt(b)")
last = graph("last", "y = Sigmoid(x)")

def right(x):
    if sprung("kill-kernel"):
        os.kill(os.getpid(), signal.SIGKILL)
    return x + x
def wrong(x): return x * WRONG
def crashes(x): ctypes.string_at(0)

@oa.case(right, wrong, crashes, inputs=lambda: (torch.randn(4, 16),), faults=[wrong])
def double(x): return 2 * x
"""
GRAPHS = ["-k", "onnxruntime"]
"""Six items that need no further process with torch in it."""
ALL = ["-k", "onnxruntime or double"]


class Suite:
    def __init__(self, folder):
        self.folder, self.traps, self.cases = folder, folder / "traps", folder / "cases/scaled.py"
        self.traps.mkdir(exist_ok=True)
        self.cases.parent.mkdir(exist_ok=True)
        self.cases.write_text(CASES.format(traps=str(self.traps)))
        (self.cases.parent / "neighbour.py").write_text("WRONG = 2.01\n")

    def trap(self, name):
        (self.traps / name).touch()

    def armed(self):
        return [path.name for path in self.traps.iterdir() if path.name != "log"]

    def made(self):
        """The graphs made since the last call, each with the file that made it."""
        log = self.traps / "log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [line.split(" ", 1) for line in lines]

    def start(self, *options, command="run"):
        words = [sys.executable, "-m", "opassay", command, self.cases, *options]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores Ctrl-C.
        return subprocess.Popen(list(map(str, words)), cwd=self.folder, env=environment, preexec_fn=heeding, **pipes)

    def finish(self, *options, command="run"):
        process = self.start(*options, command=command)
        output = process.communicate()[0]
        return process.returncode, output

    def await_traps(self, process):
        until(lambda: not self.armed() or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def essence(run):
    """All of each finding, but for what says where and how it was run."""
    findings = (run if hasattr(run, "findings") else read_run(run)).findings
    return [
        (f.case, f.variant, f.check, f.status, f.message, {k: v for k, v in f.evidence.items() if k not in _HOW})
        for f in findings
    ]


_HOW = ("retries", "host", "log", "seconds")
