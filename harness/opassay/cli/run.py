"""`opassay run`."""

from contextlib import closing
from pathlib import Path

import click

from opassay.cli.judging import finish, judging_options, save
from opassay.data.errors import UsageError


@click.command(short_help="Run suites of cases; the built-in ones by default.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("-k", "expression", default="", metavar="EXPR", help="Select by id, as in -k 'rope and not fp16'.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where to run (default cpu).")
@click.option(
    "--repeats",
    type=click.IntRange(0),
    default=200,
    metavar="N",
    help="Calls in the stability check (default 200).",
)
@click.option(
    "--rebuilds",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Also build each case in N fresh processes, and compare them (default 0).",
)
@click.option("--full", is_flag=True, help="Also run the full-size shapes.")
@click.option("-v", "--verbose", is_flag=True, help="Explain the checks that pass, too.")
@judging_options
def run(
    paths: tuple[Path, ...],
    expression: str,
    device: str,
    repeats: int,
    rebuilds: int,
    full: bool,
    verbose: bool,
    out: Path | None,
    strict: bool,
    timeout: float,
    seed: int,
) -> None:
    """Check the cases in the Python files and folders PATH, or the built-in suite if none is given."""
    from opassay.data.findings import Finding, Status
    from opassay.data.run_file import prepare_folder
    from opassay.engine.collect import collect
    from opassay.engine.selection import matches
    from opassay.engine.settings import Settings
    from opassay.report.terminal import Terminal

    with closing(Terminal()) as terminal:
        terminal.progress("collecting cases", None)
        found = collect(paths, full)
        items = [item for item in found if matches(expression, item.id)]
        if not found:
            raise UsageError("No cases were found, so nothing was checked. Declare one with @oa.case.")
        if not items:
            raise UsageError(f"-k '{expression}' matches none of {len(found)} items. Ids look like {found[0].id}.")
        if out:
            prepare_folder(out)
        from opassay.engine.suite_job import SuiteRun

        findings: list[Finding] = []
        settings = Settings(tuple(map(str, paths)), device, seed, repeats, rebuilds, timeout, full, strict)
        with SuiteRun(settings) as suite:
            for done, item in enumerate(items):
                terminal.progress(f"{done + 1}/{len(items)} {item.id}", done / len(items))
                try:
                    new = suite.check(item)
                except KeyboardInterrupt:
                    # What was found is kept, with a mark so that it cannot be taken for a whole run.
                    message = f"Interrupted, with {len(items) - done} of {len(items)} items not checked."
                    save([*findings, Finding(item.case, {}, "accuracy", Status.ERROR, message)], device, out)
                    raise
                terminal.show(new, verbose)
                findings += new
        finish(findings, terminal, device, out, strict)
