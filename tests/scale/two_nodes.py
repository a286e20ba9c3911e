"""Runs a suite on a real Ray cluster of two nodes. Only test_ray.py starts this, inside namespaces of its own."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.scale.suite import ALL, GRAPHS, Suite, until

ADDRESS = "127.0.0.2:6379"  # Ray would put the machine's own address in place of 127.0.0.1.


def node(suite, *options):
    """It cannot see the cases' folder, as on a machine with a disk of its own."""
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', suite.cases.parent]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    sizes = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
    return subprocess.Popen([*hidden, *command, *sizes, *options])


def raylets(process):
    assert process.poll() is None, "The node has ended."
    return [child for child in psutil.Process(process.pid).children(recursive=True) if child.name() == "raylet"]


def main(folder):
    assert os.getpid() == 1, "Whatever is started here must end with this process."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    suite, results = Suite(folder), {}
    head = node(suite, "--head", "--node-ip-address=127.0.0.2", "--port=6379", "--include-dashboard=false")
    results["serial"] = suite.finish(*ALL, "--out", "serial")
    until(lambda: raylets(head))
    second = node(suite, f"--address={ADDRESS}", "--node-ip-address=127.0.0.3")
    until(lambda: raylets(second))
    suite.made()

    def on_ray(name, *options):
        return suite.start("--ray", ADDRESS, "--out", name, *options)

    def keep(name, process):
        output = process.communicate()[0]
        results[name] = process.returncode, output
        print(name, output, flush=True)

    suite.trap("kill-worker-overflow")
    keep("ray", on_ray("ray", *ALL, "--jobs", 2))
    results["made"], results["armed"] = suite.made(), suite.armed()
    keep("gpu", on_ray("gpu", *GRAPHS, "--device", "cuda"))

    suite.trap("hang-last")
    process = on_ray("resumed", *GRAPHS)
    suite.await_traps(process)
    process.terminate()
    keep("cancelled", process)
    keep("resumed", on_ray("resumed", *GRAPHS, "--resume"))

    # One worker hangs on each node. The second node is then lost, and the first one's worker.
    suite.trap("hang-first")
    suite.trap("hang-overflow")
    process = on_ray("lost", *GRAPHS)
    suite.await_traps(process)
    for victim in [*psutil.Process(second.pid).children(recursive=True), second]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    (worker,) = (child for child in raylets(head)[0].children() if "Worker.check" in " ".join(child.cmdline()))
    worker.kill()
    keep("lost", process)

    with socket.create_server(("127.0.0.1", 0)) as mute:
        keep("mute", suite.start("--ray", f"127.0.0.1:{mute.getsockname()[1]}", *GRAPHS))
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
