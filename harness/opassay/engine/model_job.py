"""All the checks of one model: run it, compute the truth, and judge."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from opassay.checks.answer import Answer
from opassay.checks.graph import check_accuracy
from opassay.checks.precision import MIN_COSINE, check_precision
from opassay.checks.stability import check_backend_stability
from opassay.data.binding import are_floats, lossless
from opassay.data.errors import NoTruth, UsageError
from opassay.data.findings import Finding, Status, gravest
from opassay.data.model_file import Model, invalidity
from opassay.data.regions import Region, carried_over, everywhere
from opassay.engine.request import Feeds, Request
from opassay.oracle.formats import BY_NAME, FP32, DeviceFormat, Format
from opassay.oracle.graph.emulation import Rounding, emulate
from opassay.oracle.graph.interpreter import CannotRun, Coverage, UnknownOperator
from opassay.oracle.graph.narrowing import narrow_model, output_formats, own_format
from opassay.oracle.graph.truth import Progress, graph_oracle, require_room, silent
from opassay.oracle.sampling import Oracle, PerOutput
from opassay.runners.backends import Backend
from opassay.runners.child import Breakdown
from opassay.runners.protocol import Build, Placement, Refusal, device_name
from opassay.runners.recompiling import recompiled


@dataclass(frozen=True)
class _Results:
    """What one runner produced: its outputs for each set of inputs, or why there are none."""

    variant: dict[str, str]
    outputs: Sequence[Feeds] = ()
    placement: Placement | None = None
    trouble: Answer | None = None
    region: Region | None = None
    """What a device computed in its own format, in the model that gives the truth."""


def check_model(request: Request, backend: Backend | None, progress: Progress = silent) -> list[Finding]:
    """Judges `backend`, or the request's stored outputs if there is none."""
    with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
        job = _Job(request, Path(folder), progress)
        try:
            runs = [job.run(backend)] if backend else job.stored()
            findings = job.findings(runs)
            if backend and (request.repeats or request.fresh) and findings[0].status not in (Status.FAIL, Status.ERROR):
                findings.append(job.stability(backend, runs[0]))
            return findings
        except CannotRun as error:
            remedy = "The inputs were generated: give sizes with --shape NAME=1x128, or pass --inputs."
            raise UsageError(
                f"{error} {remedy if request.guessed else 'Check the inputs against the model.'}"
            ) from None


def _require_same_interface(request: Request) -> None:
    """A rewrite may narrow its float inputs, and must take the original's inputs unchanged otherwise."""
    for feeds in request.iterations:
        for spec in request.model.inputs:
            x = feeds[spec.name]
            floats = are_floats(x.dtype, spec.dtype)
            if not spec.accepts(x.shape) or not (floats or lossless(x, spec.dtype) is not None):
                raise UsageError(
                    f"The model takes '{spec.name}' as {spec.dtype} {spec.declared}, and the original is given "
                    f"{x.dtype} {list(x.shape)}. Use --shape or --inputs that suit both."
                )


class _Job:
    def __init__(self, request: Request, folder: Path, progress: Progress) -> None:
        self.request, self.progress = request, progress
        self.original = request.original or request.model
        own = own_format(request.model)
        asked = BY_NAME[request.dtype] if request.dtype else own
        # A device converts to its own format by itself, so the model stays as it is.
        self.device_format = asked if isinstance(asked, DeviceFormat) else None
        self.format = own if self.device_format else asked
        if self.format is not own and own is not FP32:
            raise UsageError(
                f"The model computes in {own.name}, and only an fp32 model can be converted to {self.format.name}. "
                "Leave --dtype out, or check the fp32 original."
            )
        if request.original:
            _require_same_interface(request)
        self.width = max(require_room(self.original, feeds) for feeds in request.iterations)
        self.subject = request.model
        self.left_in_fp32: set[str] = set()
        if self.format is not own:
            progress(f"converting to {self.format.name}", None)
            self.subject, self.left_in_fp32 = narrow_model(request.model, self.format, folder)
        # Our own conversion is known exactly, so it is its own truth. Anyone else's is judged against the
        # original, with room for rounding any value to 16 bits in the outputs that it narrowed.
        foreign = bool(request.original or request.stored)
        self.judged_by = self.original if foreign else self.subject
        self.narrowed: dict[str, Format] = {}
        if foreign and self.format.bits < FP32.bits:
            before, after = output_formats(self.original), output_formats(self.subject)
            converted = self.subject is not request.model
            self.narrowed = {
                name: fmt
                for name in before
                if (fmt := after[name]) and fmt.bits < FP32.bits and (converted or fmt is not before[name])
            }
        self.coverage = Coverage()

    def stored(self) -> list[_Results]:
        region = everywhere(self.device_format.name, self.judged_by.proto) if self.device_format else None
        variant = {"device": "unknown", "dtype": self._precision_of(region).name}
        return [
            _Results({"backend": runner or "stored"} | variant, outputs, region=region)
            for runner, outputs in self.request.stored.items()
        ]

    def run(self, backend: Backend) -> _Results:
        provider = self.request.provider
        variant = {"backend": backend.name, "device": device_name(provider), "dtype": self.format.name}
        self.progress(f"running {backend.name}", None)
        try:
            arrays, placement = backend.execute(self._build, list(map(self._subject_feeds, self.request.iterations)))
        except Refusal as refusal:
            return _Results(variant, trouble=self._blame_model() or Answer(Status.ERROR, str(refusal), {}))
        except Breakdown as breakdown:
            evidence = {"fault": breakdown.kind, "log": breakdown.log}
            failure = Answer(Status.FAIL, f"{backend.name} {breakdown}.", evidence)
            return _Results(variant, trouble=self._blame_model() or failure)
        specs = self.subject.outputs
        for outputs in arrays:
            if len(outputs) != len(specs):
                message = f"{backend.name} gives {len(outputs)} outputs, and the model has {len(specs)}."
                return _Results(variant, trouble=Answer(Status.FAIL, message, {"fault": "outputs"}))
            for spec, array in zip(specs, outputs, strict=True):
                if array.dtype != spec.dtype:
                    message = f"Output '{spec.name}' is {array.dtype}, and should be {spec.dtype}."
                    return _Results(variant, trouble=Answer(Status.FAIL, message, {"fault": "dtype"}))
        named = [{spec.name: array for spec, array in zip(specs, outputs, strict=True)} for outputs in arrays]
        region = placement.region
        if self.device_format and not (region and region.format == self.device_format.name):
            placement = replace(placement, fallback=f"{backend.name} computed nothing in {self.device_format.name}")
        if region and self.judged_by is not self.subject:
            region = carried_over(region, self.subject.proto, self.judged_by.proto)
        variant |= {"device": placement.device, "dtype": self._precision_of(region).name}
        return _Results(variant, named, placement, region=region)

    def _precision_of(self, region: Region | None) -> Format:
        return BY_NAME[region.format] if region and self.format is FP32 else self.format

    @property
    def _build(self) -> Build:
        return Build(self.subject.path.absolute(), self.format.name, self.request.provider)

    def stability(self, backend: Backend, results: _Results) -> Finding:
        request, feeds = self.request, self._subject_feeds(self.request.iterations[0])
        # Where a compiler chooses each node's precision, it is the compiler that has to be steady.
        compiles = results.region is not None
        digests = partial(partial(recompiled, backend) if compiles else backend.digests, self._build, feeds)
        answer = check_backend_stability(digests, request.repeats, request.fresh, compiles)
        evidence = answer.evidence | {"seed": request.seed, "replay": request.replay}
        return Finding(request.case, results.variant, "stability", answer.status, answer.message, evidence)

    def _blame_model(self) -> Answer | None:
        """A backend is not at fault for breaking on an invalid model. A rewrite that made it invalid is."""
        problem = invalidity(self.request.model)
        if problem and self.request.original:
            return Answer(Status.FAIL, f"The model is not valid ONNX: {problem}.", {"fault": "invalid"})
        if problem:
            raise UsageError(f"'{self.request.model.path}' is not valid ONNX: {problem}. Export it again.")
        return None

    def _subject_feeds(self, feeds: Feeds) -> Feeds:
        """A converted model may take its inputs in 16 bits."""
        with np.errstate(over="ignore"):
            return {spec.name: feeds[spec.name].astype(spec.dtype, copy=False) for spec in self.subject.inputs}

    def _oracle(self, model: Model, feeds: Feeds, narrow: Format | None = None, region: Region | None = None) -> Oracle:
        made = partial(graph_oracle, width=self.width, seed=self.request.seed, progress=self.progress)
        return made(model, feeds, self.coverage, narrow=narrow, region=region)

    def findings(self, runs: Sequence[_Results]) -> list[Finding]:
        answers: dict[tuple[int, str], list[Answer]] = {}
        for i, feeds in enumerate(self.request.iterations):
            formats = [self.narrowed.get(spec.name) for spec in self.judged_by.outputs]
            oracles = {fmt: self._oracle(self.judged_by, feeds, fmt, runs[0].region) for fmt in formats}
            oracle = PerOutput([oracles[fmt] for fmt in formats], self.request.glance)
            for r, results in enumerate(runs):
                for check, answer in self._answers(results, i, oracle):
                    answers.setdefault((r, check), []).append(answer)
        return [self._finding(runs[r], check, found) for (r, check), found in answers.items()]

    def _answers(self, results: _Results, i: int, oracle: PerOutput) -> Iterator[tuple[str, Answer]]:
        trouble = results.trouble
        if trouble and trouble.evidence.get("fault") == "hang":  # The truth might never end either.
            yield "accuracy", trouble
            return
        try:
            if trouble:
                oracle.budgets()  # If the inputs are to blame, this says so.
            yield "accuracy", trouble or self._accuracy(results, results.outputs[i], oracle)
            if self._precision_of(results.region).name in MIN_COSINE:
                yield "precision", self._precision(results, i, oracle)
        except NoTruth as error:
            yield "accuracy", trouble or Answer(Status.INCONCLUSIVE, str(error), {})

    def _accuracy(self, results: _Results, outputs: Feeds, oracle: PerOutput) -> Answer:
        specs = self.judged_by.outputs
        for spec in specs if self.request.original else ():
            got = outputs[spec.name].dtype
            if got != spec.dtype and not (spec.name in self.narrowed and are_floats(got, spec.dtype)):
                return Answer(
                    Status.FAIL,
                    f"Output '{spec.name}' is {got}, and {spec.dtype} in the original.",
                    {"fault": "dtype"},
                )
        answer = check_accuracy(outputs, specs, oracle)
        if self.request.stored and answer.evidence.get("fault") == "shape":
            raise UsageError(f"{answer.message} Give the inputs and outputs of one and the same run.")
        notes = answer.evidence.setdefault("notes", [])
        placement = results.placement
        if placement:
            answer.evidence.update(placement.evidence, notes=notes)
            notes += placement.evidence.get("notes", [])
        elif results.region:
            notes.append(f"the budget allows every step to round to {results.region.format}")
        if placement and placement.kernels:
            answer.evidence["kernels"] = dict(placement.kernels)
        if placement and placement.fallback:
            answer.evidence["fallback"] = placement.fallback
            if answer.status is Status.PASS:
                message = f"{placement.fallback}, so its result, though within budget, does not answer the question."
                return replace(answer, status=Status.INCONCLUSIVE, message=message)
            notes.append(placement.fallback)
        elif placement and placement.widened:
            answer.evidence["widened"] = placement.widened
            notes.append(f"{placement.widened}; this says nothing of a device that computes in {self.format.name}")
        return answer

    def _precision(self, results: _Results, i: int, oracle: PerOutput) -> Answer:
        feeds = self.request.iterations[i]
        full = oracle if self.judged_by is self.original else self._oracle(self.original, feeds)
        truths = {spec.name: budget.truth for spec, budget in zip(self.original.outputs, full.budgets(), strict=True)}
        fmt = self._precision_of(results.region)
        target = MIN_COSINE[fmt.name] if self.request.min_cosine is None else self.request.min_cosine
        if isinstance(fmt, DeviceFormat):  # The device hides nothing, and only it can say what overflowed.
            overflows = results.placement.overflows if results.placement else ()
            return check_precision(results.outputs[i], truths, fmt, target, overflows)
        own = check_precision(results.outputs[i], truths, self.format, target) if results.outputs else None
        hides = own is None or bool(results.placement and results.placement.widened)
        # Where the runner's own result fails, emulation still serves to name the node that overflows.
        if own is not None and not hides and own.status is not Status.FAIL:
            return own
        self.progress(f"emulating {self.format.name}", None)
        rounding = Rounding()
        try:
            emulated = emulate(self.subject, self._subject_feeds(feeds), rounding)
        except UsageError as error:
            if own is not None and own.status is Status.FAIL:
                return own
            if isinstance(error, UnknownOperator):
                message = "The backend hides overflow, and vendor operators cannot be emulated. Use a GPU --provider."
                return Answer(Status.INCONCLUSIVE, message, {})
            return Answer(
                Status.INCONCLUSIVE, f"The backend hides overflow, and emulation is not possible. {error}", {}
            )
        answer = check_precision(emulated, truths, self.format, target, rounding.overflows)
        if own is not None and own.status is Status.FAIL and (not hides or answer.status is not Status.FAIL):
            return check_precision(results.outputs[i], truths, self.format, target, rounding.overflows)
        note = f"judged under faithful {self.format.name} rounding"
        if own is not None:
            cosine = min((row["cosine"] for row in own.evidence["outputs"].values()), default=1.0)
            answer.evidence["backend_cosine"] = cosine
            note += f"; {results.variant['backend']} computes wider here, and its own output scores {cosine:.6f}"
        answer.evidence["notes"].append(note)
        return replace(answer, evidence=answer.evidence | {"emulated": True})

    def _finding(self, results: _Results, check: str, answers: list[Answer]) -> Finding:
        """The worst of the iterations speaks for all."""
        status = gravest(answer.status for answer in answers)
        index, answer = max(
            ((i, a) for i, a in enumerate(answers) if a.status is status),
            key=lambda pair: pair[1].evidence.get("score", -pair[1].evidence.get("cosine", 0.0)),
        )
        notes = list(answer.evidence.get("notes", []))
        if self.left_in_fp32 and status is Status.PASS and not self.request.stored:
            operators = ", ".join(sorted(self.left_in_fp32))
            message = f"{operators} could not be converted to {self.format.name}, so a pass would not cover them."
            status, answer = Status.INCONCLUSIVE, replace(answer, message=message)
        if len(answers) > 1 and not results.trouble:
            notes.append(f"this is the worst of {len(answers)} sets of inputs, number {index + 1}")
        if check == "accuracy" and status is not Status.ERROR:
            notes += self.request.notes
            notes += self.coverage.notes(status is Status.FAIL)
            if self.narrowed and self.request.original:
                notes.append(f"the budget allows every step toward {', '.join(self.narrowed)} to round to 16 bits")
        evidence = answer.evidence | {
            "notes": list(dict.fromkeys(notes)),
            "iterations": len(answers),
            "shapes": {name: list(x.shape) for name, x in self.request.iterations[index].items()},
            "seed": self.request.seed,
            "replay": self.request.replay,
        }
        # A backend that did not run has no part in a precision verdict.
        emulated = check == "precision" and results.trouble is not None
        variant = results.variant | ({"backend": "emulation", "device": "cpu"} if emulated else {})
        return Finding(self.request.case, variant, check, status, answer.message, evidence)
