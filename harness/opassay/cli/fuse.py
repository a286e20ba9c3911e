"""`opassay fuse`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from opassay.cli.judging import Filling, finish, generating_options, judging_options, replay_of


@click.command(cls=Filling, short_help="Apply graph passes to an ONNX model, and write the result if it checks out.")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), required=True, metavar="OUT.onnx", help="What to write."
)
@click.option(
    "--passes",
    metavar="A,B",
    help="Default: glu, rope, shape-chains and rope-tables-fp32. Also activation-scaling[:factor=64], "
    "onnx-to-zhigh[:z=16][:analysis=1] and zhigh-to-onnx[:inputs=1].",
)
@click.option("--backend", metavar="NAME", help="What runs the result for its check (default onnxruntime, or torch).")
@generating_options
@judging_options
def fuse(
    model: Path,
    output: Path,
    passes: str | None,
    backend: str | None,
    out: Path | None,
    strict: bool,
    timeout: float,
    **given: Any,
) -> None:
    """Rewrite MODEL, say what fired and why each near miss did not, and check the result against MODEL.

    Nothing is written if that check fails.
    """
    from opassay.data.known import mark_known
    from opassay.data.run_file import prepare_folder
    from opassay.report.terminal import Terminal
    from opassay.runners.backends import Backend, default_backend

    mark_known([])  # A bad list of known failures is reported before the work.
    with ExitStack() as stack:
        terminal = stack.enter_context(closing(Terminal()))
        terminal.progress("reading the model", None)
        runner = stack.enter_context(closing(Backend(backend or default_backend(), timeout)))
        from opassay.data.passes import chosen_passes
        from opassay.engine.request import Request, case_name, chosen_inputs, load_models

        original, chosen = load_models(model, None)[0], chosen_passes(passes)
        notes: list[str] = []
        iterations = chosen_inputs(original, given, notes)
        from opassay.engine import drafts, fuse_job

        if out:
            prepare_folder(out)
        drafts.require_target(output, original)
        runner.require()
        replay = replay_of(click.get_current_context())
        seed, guessed = given["seed"], not given["inputs"]
        request = Request(case_name(model), original, iterations, replay, seed=seed, guessed=guessed, notes=notes)
        findings, written = fuse_job.fuse(request, chosen, output, runner, strict, terminal.progress)
        terminal.show(mark_known(findings))
        terminal.say(f"Wrote {output}." if written else f"Did not write {output}.")
        finish(findings, terminal, "cpu", out, strict)
