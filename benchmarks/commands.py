"""Runs the installed command as a user would, and times it."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opassay.data.run_file import read_run

OPASSAY = str(Path(sys.executable).with_name("opassay"))


def timed(*arguments):
    start = time.perf_counter()
    subprocess.run([OPASSAY, *map(str, arguments)], capture_output=True, check=False)
    return time.perf_counter() - start


def check(*arguments):
    """Findings by check, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as out:
        seconds = timed("check", *arguments, "--out", out)
        return {finding.check: finding for finding in read_run(Path(out)).findings}, seconds
