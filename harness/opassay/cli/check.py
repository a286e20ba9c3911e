"""`opassay check`."""

from contextlib import ExitStack, closing
from pathlib import Path

import click

from opassay.cli.judging import Between, finish, input_options, judging_options, replay_of
from opassay.data.errors import UsageError


@click.command(short_help="Judge a backend on an ONNX model, or a rewritten model against its original.")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--backend", metavar="NAME", help="onnxruntime (the default where installed), openvino, torch or nnpa-sim."
)
@click.option("--provider", metavar="NAME", help="An execution provider or device, such as CUDA (default CPU).")
@click.option(
    "--dtype",
    type=click.Choice(["fp32", "fp16", "bf16", "dlfloat16"]),
    help="Run in this precision (default: the model's own). Any but fp32 adds the precision verdict.",
)
@input_options
@click.option("--against", type=click.Path(path_type=Path), metavar="ORIGINAL", help="Take the truth from this model.")
@click.option("--outputs", multiple=True, metavar="[NAME=]FILE", help="Judge these stored outputs, and run no backend.")
@click.option(
    "--min-cosine",
    type=Between(-1, 1),
    metavar="X",
    help="The precision target (default 0.999 for fp16 and dlfloat16, 0.99 for bf16).",
)
@click.option("--repeats", type=click.IntRange(0), metavar="N", help="Also run N times, and compare the bits.")
@click.option(
    "--rebuilds", type=click.IntRange(0, 100), metavar="N", help="Also build in N fresh processes, and compare them."
)
@judging_options
def check(
    model: Path,
    backend: str | None,
    provider: str | None,
    dtype: str | None,
    inputs: tuple[str, ...],
    shape: tuple[str, ...],
    against: Path | None,
    outputs: tuple[str, ...],
    min_cosine: float | None,
    repeats: int | None,
    rebuilds: int | None,
    out: Path | None,
    strict: bool,
    timeout: float,
    seed: int,
) -> None:
    """Judge a backend's outputs on MODEL against the float64 truth, within a derived budget."""
    from opassay.data.known import mark_known
    from opassay.data.run_file import prepare_folder
    from opassay.report.terminal import Terminal
    from opassay.runners.backends import Backend, default_backend
    from opassay.runners.recompiling import rebuilders

    if outputs and (backend or provider):
        raise UsageError("--outputs are judged in place of a backend's. Leave out --backend and --provider.")
    if outputs and (repeats or rebuilds):
        raise UsageError("Stored --outputs cannot be made again. Leave out --repeats and --rebuilds.")
    if outputs and not inputs:
        if not any(Path(outputs[0]).glob("**/input_0.pb")):
            raise UsageError("Stored outputs can be judged only with the inputs that produced them. Add --inputs.")
        inputs = outputs[:1]
    mark_known([])  # A bad list of known failures is reported before the work.
    with ExitStack() as stack:
        terminal = stack.enter_context(closing(Terminal()))
        terminal.progress("reading the model", None)
        # The child imports its runtime while this process reads the files and imports torch.
        runner = None if outputs else stack.enter_context(closing(Backend(backend or default_backend(), timeout)))
        from opassay.engine.request import Request, case_name, gather_inputs, gather_outputs, load_models

        subject, original = load_models(model, against)
        notes: list[str] = []
        iterations = gather_inputs(original or subject, inputs, shape, seed, notes)
        stored = gather_outputs(original or subject, outputs, len(iterations), notes) if outputs else {}
        if out:
            prepare_folder(out)
        fresh = (
            [stack.enter_context(closing(child)) for child in rebuilders(runner, rebuilds or 0, seed)] if runner else []
        )
        request = Request(
            case_name(model),
            subject,
            iterations,
            replay_of(click.get_current_context()),
            original,
            stored,
            dtype,
            provider,
            min_cosine,
            seed,
            not inputs,
            notes,
            repeats or 0,
            fresh,
        )
        terminal.progress("starting torch", None)
        from opassay.engine.model_job import check_model

        findings = check_model(request, runner, terminal.progress)
        terminal.show(mark_known(findings))
        finish(findings, terminal, findings[0].variant["device"], out, strict)
