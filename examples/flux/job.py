"""The whole job: the fp32 image and its checks, then each narrow image and its checks, then the report."""

import io
from contextlib import closing
from dataclasses import replace
from functools import partial

from PIL.PngImagePlugin import PngInfo

from opassay import Finding, UsageError
from opassay.data.environment import describe_environment
from opassay.data.files import write_atomically
from opassay.data.findings import exit_code
from opassay.data.known import mark_known
from opassay.data.passes import chosen_passes
from opassay.data.run_file import Run, aborted, write_run
from opassay.report.terminal import Terminal

from . import likeness
from .commands import opassay
from .errors import quieten_libraries, sentence
from .graphs import FAITHFUL, Graphs, NotFused
from .options import Options
from .pipeline import Generated, generate
from .source import Source


def run(source: Source, options: Options) -> int:
    """Returns the exit status."""
    if placing := [each.name for each, _ in chosen_passes(options.passes) if each.backend]:
        raise UsageError(f"{placing[0]} is for a device that this example does not run on. Leave it out of --passes.")
    mark_known([])  # A bad list of known failures is reported before the work.
    quieten_libraries()
    out = options.output_dir
    out.mkdir(parents=True, exist_ok=True)
    # Nothing of an earlier run may be taken for this one's.
    for pattern in ("run.json", "report.html", "[bf][fp][13][62].png", "[bf][fp][13][62]-[0-9][0-9].png"):
        for file in out.glob(pattern):
            file.unlink()
    with closing(Terminal()) as terminal:
        job = _Job(source, options, terminal)
        try:
            job.make_images()
        except NotFused as error:
            job.save(str(error))
        except BaseException as error:
            job.save(sentence(error))
            raise
        else:
            job.save()
    return exit_code(job.findings, strict=False)


class _Job:
    def __init__(self, source: Source, options: Options, terminal: Terminal) -> None:
        self._source, self._options, self._terminal = source, options, terminal
        self._graphs = Graphs(source, options, lambda activity: terminal.say(f"... {activity}"))
        self.findings: list[Finding] = []

    def make_images(self) -> None:
        reference = self._image("fp32")
        for dtype in self._options.dtypes:
            self._add([self._compared(self._image(dtype), reference, dtype)], verbose=True)
        if self._source.caption:
            self._terminal.say(self._source.caption)

    def save(self, stopped: str | None = None) -> None:
        self._graphs.release()
        self._add(self._graphs.unreported())
        out, run = self._options.output_dir, Run(describe_environment(self._options.device), self.findings)
        if stopped and not self.findings:
            return
        write_run(aborted(run, stopped) if stopped else run, out)
        opassay("report", out, "-o", out / "report.html")
        self._terminal.summary(self.findings, f"{out / 'run.json'} and {out / 'report.html'}")

    def _add(self, findings: list[Finding], verbose: bool = False) -> None:
        self.findings += (findings := mark_known(findings))
        passes = [each for each in findings if each.check == "structure"]
        if fired := [f"{each.evidence['pass']} x{each.evidence['fired']}" for each in passes if each.evidence["fired"]]:
            self._terminal.say(f"... fused {passes[0].case}: {', '.join(fired)}")
        self._terminal.show([each for each in findings if each.check != "structure"], verbose)

    def _image(self, dtype: str) -> Generated:
        def on_step(step: int) -> None:
            self._terminal.progress(f"denoising in {dtype}", step / self._options.denoising_steps)

        made = generate(self._source, self._options, partial(self._graphs.run, dtype), on_step)
        notes = PngInfo()
        if self._source.caption:
            notes.add_text("Comment", self._source.caption)
        for i, image in enumerate(made.images, 1):
            path = self._options.output_dir / (f"{dtype}.png" if len(made.images) == 1 else f"{dtype}-{i:02}.png")
            likeness.pixels(image).save(file := io.BytesIO(), "PNG", pnginfo=notes)
            write_atomically(path, file.getvalue())
            self._terminal.say(f"Wrote {path}.")
        for found in self._graphs.checked(dtype):
            self._add(found)
        return made

    def _compared(self, made: Generated, reference: Generated, dtype: str) -> Finding:
        options = self._options
        given = {"psnr": options.min_psnr, "ssim": options.min_ssim, "drift": options.max_drift}
        targets = replace(likeness.TARGETS[dtype], **{key: value for key, value in given.items() if value is not None})
        drifts = list(map(likeness.drift, made.latents, reference.latents))
        status, message, evidence = likeness.judge(made.images, reference.images, drifts, dtype, targets)
        what = f'"{options.prompt}", seed {options.seed}, {options.image_width} by {options.image_height} pixels.'
        narrow = " and ".join(stage.name for stage in self._source.family.stages if stage.narrow)
        evidence |= {
            "caption": f"{what} {self._source.caption}".strip(),
            "notes": [f"in {dtype}, with rounding after every node: {narrow}; the rest stays in fp32"],
            "seed": options.seed,
        }
        variant = {"backend": FAITHFUL, "device": options.device, "dtype": dtype}
        return Finding(self._source.name, variant, "image", status, message, evidence)
