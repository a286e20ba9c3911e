"""All the checks of one candidate of a kernel case, in one dtype and shape. This runs in a child process."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opassay.checks.answer import Answer
from opassay.checks.gradients import check_gradients
from opassay.checks.kernel import check_accuracy
from opassay.checks.kernel_precision import check_kernel_precision
from opassay.checks.kernel_subject import Options, Subject, crashed
from opassay.checks.memory import Layout, check_memory, layouts_of, run_fenced, where
from opassay.checks.precision import MIN_COSINE, MIN_COSINE_FP8
from opassay.checks.stability import Built, check_stability
from opassay.checks.validation import check_validation
from opassay.data.cases import DTYPES, Function, Inputs, KernelCase
from opassay.data.errors import NoTruth, UsageError, brief
from opassay.data.findings import Status
from opassay.engine.collect import Item
from opassay.engine.settings import Settings
from opassay.oracle.formats import BY_NAME, FP8, format_of
from opassay.runners.function import Signature, call, digest, span_of
from opassay.runners.guards import Guards, Side
from opassay.runners.triton_interpreter import Interpreter, watched

# The interpreter takes about 5 ms a program, and an item makes about 400 calls.
_MOST_PROGRAMS = 256
# A backward is repeated a tenth as often as its forward. An atomic sum varies within a few calls.
_BACKWARD_SHARE = 10
_NARROW = {name: BY_NAME[name] for name in MIN_COSINE} | FP8


@dataclass(frozen=True)
class Report:
    """What travels back to the parent."""

    answers: dict[str, Answer]
    interpreted: bool = False
    layouts: list[dict[str, object]] = field(default_factory=list)
    """Those that `fence` can try."""


class _Skipped(BaseException):
    """Not an `Exception`, which a check would take for a fault of the candidate."""


def check(item: Item, settings: Settings) -> Report:
    _job.cache_clear()
    with watched() as interpreter:
        try:
            job = _job(item, settings)
            interpreter.most_programs = _MOST_PROGRAMS
            job.warm_up()
            interpreter.most_programs = float("inf")
            answers = dict(job.answers(interpreter))
        except _Skipped as reason:
            answers = {"accuracy": Answer(Status.SKIP, str(reason), {})}
        except NoTruth as error:
            answers = {"accuracy": Answer(Status.INCONCLUSIVE, str(error), {})}
        fenced = settings.device == "cpu" and "memory" in answers and answers["memory"].status is Status.PASS
        layouts = [where(*layout) for layout in job.layouts] if fenced else []
    return Report({name: replace(a, failing=None) for name, a in answers.items()}, interpreter.launches > 0, layouts)


def accuracy_of(item: Item, settings: Settings, regimes: Sequence[str] | None = None) -> Answer:
    """The one check that timing waits for. It skips a kernel that would run in Triton's interpreter."""
    with watched() as interpreter:
        try:
            job = CaseJob(item, settings)
            interpreter.most_programs = 0
            with suppress(_Skipped):
                job.warm_up()
            if interpreter.launches:
                return Answer(Status.SKIP, "A time in Triton's interpreter would mean nothing. Use a GPU.", {})
            return replace(check_accuracy(job.subject, regimes), failing=None)
        except _Skipped as reason:
            return Answer(Status.SKIP, str(reason), {})
        except NoTruth as error:
            return Answer(Status.INCONCLUSIVE, str(error), {})


def arguments_of(item: Item, settings: Settings) -> list[Any]:
    return CaseJob(item, settings).args


def fence(item: Item, settings: Settings, layout: int, side: Side) -> None:
    """Follows `check`. The parent makes each call by itself, so that it knows which one killed this process."""
    job = _job(item, settings)
    with watched(), suppress(_Skipped):
        run_fenced(job.subject, job.layouts[layout][1], side)


def build(item: Item, settings: Settings, usual: Built | None = None) -> Built:
    """One call, in whichever process is asked. It is judged only if its bits are not the `usual` ones."""
    job = _job(item, settings)
    tensors = [a.tensor for a in job.signature.arguments]
    with watched():
        try:
            outcome = call(job.candidate, job.signature, tensors)
        except (Exception, _Skipped) as error:
            return Built(digest(tensors), "", crashed(error))
        built = Built(digest(tensors), digest([*outcome.outputs, *(outcome.arguments[i] for i in outcome.mutated)]))
        if usual is None or built == usual:
            return built
        return replace(built, fault=job.subject.fault_in(job.subject.given, job.subject.judged(outcome)))


class CaseJob:
    def __init__(self, item: Item, settings: Settings) -> None:
        case = item.resolve()
        assert isinstance(case, KernelCase)
        self.item, self.case, self.settings = item, case, settings
        self.candidate = _skippable({**case.candidates, **case.faults}[item.runner])
        self.uncast = self._made(case.makers()[item.shape])
        if stray := [position for position in case.keep_dtype if position not in range(len(self.uncast))]:
            raise UsageError(f"`keep_dtype` names argument {stray[0]}, and there are {len(self.uncast)}. Count from 0.")
        dtype = getattr(torch, DTYPES[item.dtype])
        self.args = [x if i in case.keep_dtype else _converted(x, None, dtype) for i, x in enumerate(self.uncast)]
        self.signature = Signature(self.args, case.domains)
        self._first: list[Tensor] = []

    def _made(self, make: Inputs) -> list[Any]:
        torch.manual_seed(self.settings.seed)
        np.random.seed(self.settings.seed % 2**32)
        random.seed(self.settings.seed)
        try:
            args = _skippable(make)()
        except Exception as error:
            raise UsageError(f"The case's inputs raised {type(error).__name__}: {brief(error)}. Mend them.") from error
        return _converted(list(args) if isinstance(args, tuple | list) else [args], self.settings.device, None)

    @cached_property
    def subject(self) -> Subject:
        options = Options(self.case.domains, self.case.budget, self.settings.seed)
        return Subject(self.candidate, self.case.reference, self.args, options)

    @cached_property
    def layouts(self) -> list[Layout]:
        return list(layouts_of(self.subject))

    def warm_up(self) -> None:
        """Lets the candidate skip before the truth is paid for. The bands keep a stray write from doing harm."""
        tensors = [a.tensor for a in self.signature.arguments]
        with suppress(Exception):
            self._first = [y.clone() for y in Guards().call(self.candidate, self.signature, tensors)]

    def _stability(self) -> Answer:
        """The very first call is judged too: it is the one that compiles, tunes and fills caches."""
        subject, count = self.subject, len(self._first) - len(self.signature.arguments)
        first = [*self._first[:count], *(self._first[count + i] for i in subject.in_place)] if self._first else None
        if first and (fault := subject.given.fault_in(first)):
            return Answer(Status.FAIL, f"The first call of all: {fault.message}", fault.evidence)
        return check_stability(subject, self.settings.repeats, self.case.deterministic)

    def answers(self, interpreter: Interpreter) -> Iterator[tuple[str, Answer]]:
        """Memory comes first: without guard bands, a write out of bounds could make any later check fail."""
        subject, case, item = self.subject, self.case, self.item
        memory = _in_every_config(interpreter, partial(check_memory, subject))
        untried = Answer(Status.SKIP, "Not tried, since the candidate writes out of bounds.", {})
        accuracy = untried
        if memory.evidence.get("fault") != "write_out_of_bounds":
            accuracy = _in_every_config(interpreter, partial(check_accuracy, subject), ["given", "shape"])
            untried = Answer(Status.SKIP, "Not tried, since accuracy failed.", {})
        yield "accuracy", accuracy if self.settings.device == "cpu" else _on_the_device(subject, accuracy)
        sound = accuracy.status not in (Status.FAIL, Status.SKIP)
        if item.dtype in _NARROW:
            yield "precision", self._precision() if sound else untried
        if self.settings.repeats:
            steady = sound or accuracy.evidence.get("glitch")  # A glitch is first of all a matter for stability.
            yield "stability", self._stability() if steady else untried
        if case.gradients is not False:
            repeats = -(-self.settings.repeats // _BACKWARD_SHARE)
            gradients = partial(
                check_gradients, subject, bool(case.gradients), repeats=repeats, bitwise=case.deterministic
            )
            yield "gradients", _in_every_config(interpreter, gradients) if sound else untried
        yield "memory", memory
        if case.invalid_inputs and (item.dtype, item.shape) == (case.dtypes[0], case.shapes[0]):
            invalid = {name: self._made(make) for name, make in case.invalid_inputs.items()}
            yield "validation", check_validation(self.candidate, invalid)

    def _precision(self) -> Answer:
        dtype, target = self.item.dtype, self.case.min_cosine
        target = MIN_COSINE.get(dtype, MIN_COSINE_FP8) if target is None else target
        uncast = [a.tensor for a in Signature(self.uncast, {}).arguments]
        return check_kernel_precision(self.subject, uncast, _NARROW[dtype], target)


_job = lru_cache(maxsize=1)(CaseJob)


def _in_every_config(
    interpreter: Interpreter, judge: Callable[[Sequence[str] | None], Answer], regimes: Sequence[str] = ("given",)
) -> Answer:
    """A GPU may choose any of an autotuner's configurations, so the interpreter tries the others in `regimes`."""
    answer = judge(None)
    count = interpreter.configs if answer.status is Status.PASS else 0
    for choice in range(1, count):
        interpreter.choice = choice
        other = judge(regimes)
        interpreter.choice = 0
        if other.status is Status.FAIL:
            other.evidence.setdefault("notes", []).append(
                f"this is with autotuner configuration {choice + 1} of {count}, after a tuning run as on a GPU"
            )
            return other
    return answer


def _on_the_device(subject: Subject, accuracy: Answer) -> Answer:
    if accuracy.status is Status.PASS:
        outputs = subject.run(subject.given.tensors).outputs
        for name, got, want in zip(subject.names, outputs, subject.given.expectation.eager, strict=True):
            if got.device.type != want.device.type:
                message = f"The candidate leaves {name} on {got.device.type}, and not on {want.device.type}."
                return Answer(Status.FAIL, message, {"fault": "device"})
    return accuracy


def _converted(args: Any, device: str | None, dtype: torch.dtype | None) -> Any:
    """With the same strides, which `to` would not keep for a slice. fp8 tensors are quantised already, and stay."""

    def convert(x: Tensor) -> Tensor:
        target = dtype if dtype and format_of(x.dtype) and not x.is_complex() else x.dtype
        if x.layout is not torch.strided or (target is x.dtype and device in (None, x.device.type)):
            return x
        return span_of(x.detach()).to(device or x.device, target).as_strided(x.shape, x.stride())

    return tree_map_only(Tensor, convert, args)


def _skippable(function: Function) -> Function:
    """`unittest.SkipTest`, `pytest.skip` and `pytest.importorskip` skip the item."""

    def skipping(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            pytest = sys.modules.get("pytest")
            reason: BaseException | None = error
            while type(reason).__name__ == "InterpreterError" and reason is not None:
                reason = reason.__cause__
            if isinstance(reason, SkipTest) or (pytest and reason and isinstance(reason, pytest.skip.Exception)):
                raise _Skipped(f"{brief(reason)}.") from None
            raise

    return skipping
