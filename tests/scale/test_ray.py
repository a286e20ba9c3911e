"""A real cluster, which can reach nothing but loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from opassay.data.run_file import read_run
from tests.scale.suite import essence

pytestmark = pytest.mark.nightly
# When the first process of a PID namespace ends, the kernel ends all the others.
_APART = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The folder of the runs, and the exit status and output of each."""
    if not find_spec("ray") or not find_spec("onnxruntime"):
        pytest.skip("Ray or onnxruntime is not installed.")
    if not shutil.which("unshare") or not shutil.which("ip"):
        pytest.skip("No network namespace can be made here: unshare or ip is missing.")
    if (probe := subprocess.run([*_APART, "ip", "link", "set", "lo", "up"], capture_output=True, text=True)).returncode:
        pytest.skip(f"No network namespace can be made here: {probe.stderr.strip()}")
    folder = tmp_path_factory.mktemp("ray")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # The path of a socket may have 107 bytes.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # Of this cluster alone.
        command = [*_APART, sys.executable, "-m", "tests.scale.two_nodes", folder]
        subprocess.run(command, env=environment, check=True, timeout=1200)
    return folder, json.loads((folder / "results.json").read_text())


def test_two_nodes_agree_with_a_serial_run_though_a_worker_is_killed(cluster):
    folder, results = cluster
    assert (results["serial"][0], results["ray"][0], results["armed"]) == (1, 1, []), results["ray"][1]
    run = read_run(folder / "ray")
    assert essence(run) == essence(folder / "serial")
    assert len({node["node"] for node in run.environment["nodes"]}) == 2
    assert {f.case for f in run.findings if "retries" in f.evidence} == {"overflow"}
    crash = next(f for f in run.findings if f.variant.get("candidate") == "crashes")
    assert "Segmentation fault" in crash.evidence["log"] and crash.evidence["host"]


def test_the_cases_are_sent_to_the_nodes(cluster):
    folder, results = cluster
    assert results["made"] and not any(file.startswith(str(folder)) for _, file in results["made"])


def test_a_lost_node_loses_no_finding(cluster):
    folder, results = cluster
    assert results["lost"][0] == 1, results["lost"][1]
    assert essence(folder / "lost") == [row for row in essence(folder / "serial") if row[0] != "double"]
    assert {f.case for f in read_run(folder / "lost").findings if "retries" in f.evidence} == {"first", "overflow"}


def test_a_cancelled_run_is_resumed(cluster):
    folder, results = cluster
    assert (results["cancelled"][0], results["resumed"][0]) == (143, 1), results["resumed"][1]
    assert "with 0 of" not in results["resumed"][1]
    assert essence(folder / "resumed") == essence(folder / "lost")


@pytest.mark.parametrize(("name", "text"), [("gpu", "has no GPU"), ("mute", "Cannot use the Ray cluster")])
def test_what_cannot_serve_is_exit_2(cluster, name, text):
    status, output = cluster[1][name]
    assert status == 2 and text in output and "Traceback" not in output
