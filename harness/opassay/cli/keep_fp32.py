"""`opassay keep-fp32`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from opassay.cli.judging import Between, Filling, finish, generating_options, replay_of
from opassay.cli.searching import build_seconds, searching_options


@click.command("keep-fp32", cls=Filling, short_help="Convert an ONNX model to fp16, keeping the fewest nodes in fp32.")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), required=True, metavar="OUT.onnx", help="What to write."
)
@click.option("--min-cosine", type=Between(-1, 1), metavar="X", help="The target, against fp32 (default 0.999).")
@click.option("--backend", metavar="NAME", help="What runs the result for its check (default onnxruntime, or torch).")
@generating_options
@searching_options
def keep_fp32(
    model: Path,
    output: Path,
    min_cosine: float | None,
    backend: str | None,
    out: Path | None,
    strict: bool,
    timeout: float,
    **given: Any,
) -> None:
    """Convert MODEL to fp16, with the fewest nodes left in fp32 that meet the target under faithful rounding.

    It needs no GPU. Give real --inputs: the ranges that it measures are those that they reach.
    """
    from opassay.data.run_file import prepare_folder
    from opassay.report.terminal import Terminal
    from opassay.runners.backends import Backend, default_backend

    with ExitStack() as stack:
        terminal = stack.enter_context(closing(Terminal()))
        terminal.progress("reading the model", None)
        runner = stack.enter_context(closing(Backend(backend or default_backend(), build_seconds(timeout))))
        from opassay.engine.request import Request, case_name, chosen_inputs, load_models

        original = load_models(model, None)[0]
        notes: list[str] = []
        iterations = chosen_inputs(original, given, notes)
        from opassay.engine import drafts, keep_job
        from opassay.triage.clock import Clock

        if out:
            prepare_folder(out)
        drafts.require_target(output, original)
        runner.require()
        replay = replay_of(click.get_current_context())
        request = Request(
            case_name(model),
            original,
            iterations,
            replay,
            min_cosine=min_cosine,
            seed=given["seed"],
            guessed=not given["inputs"],
            notes=notes,
        )
        clock = Clock(timeout, terminal.progress)
        findings, written = keep_job.keep_fp32(request, output, runner, strict, clock)
        for row in (row for finding in findings for row in finding.evidence.get("reasons", [])):
            low, high = row["range"]
            terminal.say(f"fp32  {row['node']} ({row['op']})  {low:.2g} to {high:.3g}  {row['reason']}")
        terminal.show(findings)
        terminal.say(f"Wrote {output}." if written else f"Did not write {output}.")
        finish(findings, terminal, "cpu", out, strict)
