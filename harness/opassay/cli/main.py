"""The `opassay` command."""

import os
from typing import Any

import click

from opassay.cli.bench import bench
from opassay.cli.check import check
from opassay.cli.compare import compare
from opassay.cli.fuse import fuse
from opassay.cli.history import history
from opassay.cli.keep_fp32 import keep_fp32
from opassay.cli.nightly import nightly
from opassay.cli.report import report
from opassay.cli.run import run
from opassay.cli.triage import triage
from opassay.data.errors import UsageError, brief


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Exit status 1 means that a check failed, so nothing else may end with it."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)
        except Exception as error:
            if os.environ.get("OPASSAY_TRACEBACK"):
                raise
            if isinstance(error, UsageError):
                message = str(error)
            elif isinstance(error, MemoryError):
                message = "There is not enough memory. Use smaller inputs."
            else:
                message = (
                    f"opassay itself broke: {type(error).__name__}: {brief(error)}. "
                    "Run it again with OPASSAY_TRACEBACK=1, and report what it prints."
                )
            click.echo(f"error: {message}", err=True)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="opassay")
def main() -> None:
    """Pass/fail for ML kernels and ONNX models, with no hand-picked tolerance.

    Exit status: 0 if nothing failed, 1 if a check failed, 2 if the job could not be done.
    """


for _command in (bench, check, compare, fuse, history, keep_fp32, nightly, report, run, triage):
    main.add_command(_command)
