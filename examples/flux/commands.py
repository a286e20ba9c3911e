"""Runs opassay's commands. They run in this process, which has imported torch already."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from opassay import Finding, UsageError
from opassay.cli.main import main
from opassay.data.run_file import read_run


def opassay(*words: object) -> int:
    """Returns the exit status. What the command prints is dropped, unless it is an error."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
        status = main(list(map(str, words)), "opassay", standalone_mode=False) or 0
    if status == 130:
        raise KeyboardInterrupt
    if problem := f"\n{said.getvalue()}".partition("\nerror: ")[2].strip():
        raise UsageError(f"`opassay {words[0]}` could not do its job. {problem}")
    return status


def findings_of(*words: object) -> list[Finding]:
    with tempfile.TemporaryDirectory() as out:
        opassay(*words, "--out", out)
        return list(read_run(Path(out)).findings)
