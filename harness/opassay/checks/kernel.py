"""Accuracy of a torch callable: every regime, and the calling contract."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from opassay.checks.answer import Answer
from opassay.checks.describe import NO_POWER, describe_failure, measurements
from opassay.checks.kernel_trial import Fault, Trial
from opassay.checks.verdict import BIAS_LIMIT, SPREADS, has_power, is_trivial
from opassay.data.cases import Fixed, Function
from opassay.data.errors import NoTruth, UsageError, brief
from opassay.data.findings import Status
from opassay.oracle.kernel import layouts, regimes
from opassay.oracle.kernel.reference import Reference, same_bits
from opassay.oracle.kernel.regimes import FAMILIES, Argument, Regime
from opassay.runners.function import Outcome, Signature, call, flatten_outputs, private_copy

# Truncation shifts the mean by half an ulp, which is 0.4 to 0.9 sigma. Honest kernels stay under 0.15 once the
# roundings are drawn again, since a shared error, such as that of a row's sum, then changes sign.
_BIAS_LIMIT = 0.25
_REDRAWS = 7
# These say "I do not take that", which is no wrong answer.
_REFUSALS = (AssertionError, NotImplementedError, TypeError, ValueError)
_REFUSAL_TEXT = re.compile(r"(must|to) be (\w+ )?contiguous|(requires?|expect\w*|supports?) (\w+ )?contiguous", re.I)


@dataclass(frozen=True)
class Options:
    domains: Mapping[int, str] = field(default_factory=dict)
    budget: Fixed | None = None
    seed: int = 0
    regimes: Sequence[str] | None = None
    """Names or families; None for all."""


class Subject:
    """A candidate and its reference, ready to be tried on any arguments."""

    def __init__(self, candidate: Function, reference: Function, args: Sequence[Any], options: Options) -> None:
        self.options, self._candidate = options, candidate
        self.signature = Signature(args, options.domains)
        arguments = self.signature.arguments
        tensors = [a.tensor for a in arguments]

        def flat(*xs: Tensor) -> list[Tensor]:
            return flatten_outputs(reference(*self.signature.args(xs))) + [xs[i].detach() for i in self._in_place]

        try:
            first = call(reference, self.signature, [x.contiguous() for x in tensors])
            # What the reference writes into its arguments is part of its result.
            self._in_place, self._layout, self._flat = first.mutated, first.layout, flat
            self.reference = Reference(flat, tensors, [a.free for a in arguments], options.seed)
        except (NoTruth, UsageError):
            raise
        except Exception as error:
            raise UsageError(
                f"The reference raised {type(error).__name__} on the given arguments: {brief(error)}. "
                "Make it run before checking a candidate against it."
            ) from error
        count = len(first.outputs)
        self.names = ["the output"] if count == 1 else [f"output {i}" for i in range(count)]
        self.names += [f"{arguments[i].name} after the call" for i in self._in_place]
        if not self.names:
            raise UsageError("The reference returns nothing and changes no argument. Return its result.")
        self.given = self.trial(regimes.given(arguments), tensors)

    def trial(self, regime: Regime, tensors: list[Tensor]) -> Trial:
        expectation = self.reference.expect(tensors)

        def native() -> list[Tensor]:
            try:
                return self._flat(*map(private_copy, tensors))
            except Exception:  # It does not take these strides.
                return expectation.eager

        return Trial(regime, tensors, expectation, self.names, self.options.budget, native)

    def prepare(self, regime: Regime) -> Trial | None:
        """None if the reference rejects the regime, or breaks down in it."""
        if regime.family == "given":
            return self.given
        nans = any(bool(budget.truth.isnan().any()) for budget in self.given.expectation.oracle.budgets())
        for make in regime.attempts:
            try:
                trial = self.trial(regime, make())
                if len(trial.expectation.eager) == len(self.names) and not trial.reference_breaks_down(nans):
                    return trial
            except Exception:  # Any objection means that these arguments are outside its domain.
                continue
        return None

    def run(self, tensors: Sequence[Tensor]) -> Outcome:
        outcome = call(self._candidate, self.signature, tensors)
        outputs = outcome.outputs + [outcome.arguments[i] for i in self._in_place]
        return replace(outcome, outputs=outputs, mutated=[i for i in outcome.mutated if i not in self._in_place])

    def fault_in(self, trial: Trial, outcome: Outcome) -> Fault | None:
        if outcome.mutated:
            name = self.signature.arguments[outcome.mutated[0]].name
            return Fault(f"The candidate changes its input {name}; the reference does not.", {"fault": "mutation"})
        if outcome.layout != self._layout:
            got, want = (", ".join(layout) for layout in (outcome.layout, self._layout))
            return Fault(f"The candidate returns ({got}), and the reference ({want}).", {"fault": "outputs"})
        return trial.fault_in(outcome.outputs)


def crashed(error: Exception) -> Fault:
    return Fault(f"The candidate raised {type(error).__name__}: {brief(error)}.", {"fault": "exception"})


def check_accuracy(subject: Subject) -> Answer:
    judged: list[str] = []
    skipped: dict[str, str] = {}
    powerful = [False] * len(subject.names)
    worst: tuple[float, dict[str, Any]] = (-1.0, {})
    earlier: list[tuple[Tensor, Tensor]] = []
    for regime in _chosen(subject):
        trial = subject.prepare(regime)
        if trial is None:
            skipped[regime.name] = "outside the reference's domain"
            continue
        if not all(powerful) and subject.options.budget is None:
            trial.expectation.oracle.first_look()  # Power is judged on the real budget, not on its floor.
        try:
            outcome = subject.run(trial.tensors)
        except Exception as error:
            if not _is_refusal(error, regime):
                return _failure(subject, trial, crashed(error))
            skipped[regime.name] = f"refused by the candidate: {brief(error, 120)}"
            continue
        if not all(same_bits(output, copy) for output, copy in earlier):
            message = "The next call overwrote an earlier output: the candidate reuses its output buffer."
            return _failure(subject, trial, Fault(message, {"fault": "reused_output"}))
        fault = subject.fault_in(trial, outcome)
        if fault is None and regime.family == "given" and subject.options.budget is None:
            fault = _persistent_bias(subject, trial, outcome)
            outcome = subject.run(trial.tensors) if fault is None and _is_biased(trial) else outcome
        if fault:
            return _failure(subject, trial, fault)
        judged.append(regime.name)
        earlier = [(output, output.clone()) for output in outcome.outputs]
        if regime.planted is None:
            powerful = [p or has_power(b, trial.fixed) for p, b in zip(powerful, trial.budgets, strict=True)]
        if trial.score > worst[0]:
            i = max(range(len(trial.verdicts)), key=lambda i: trial.verdicts[i].score)
            evidence = measurements(trial.verdicts[i], outcome.outputs[i], trial.budgets[i])
            worst = trial.score, evidence | _regime_evidence(regime)
    return _conclusion(subject, judged, skipped, powerful, worst[1])


def _conclusion(
    subject: Subject, judged: list[str], skipped: dict[str, str], powerful: list[bool], worst: dict[str, Any]
) -> Answer:
    notes = subject.reference.notes
    if refused := [name for name, reason in skipped.items() if reason.startswith("refused")]:
        notes.append(f"the candidate refused, and so was not judged on: {', '.join(refused)}")
    if len(skipped) - len(refused) > len(judged):
        notes.append("the reference itself breaks down in most regimes; `domains` can keep them in its range")
    evidence = {"regimes": judged, "skipped": skipped, "notes": notes}
    if not judged:
        return Answer(Status.INCONCLUSIVE, "None of the chosen regimes could be tried.", evidence)
    if not all(powerful):
        zero = [is_trivial(budget) for budget in subject.given.expectation.oracle.budgets()]
        weak = [name for name, p, z in zip(subject.names, powerful, zero, strict=True) if not (p or z)]
        if weak or not any(powerful):
            return Answer(Status.INCONCLUSIVE, NO_POWER.format(output=(weak or subject.names)[0]), evidence)
    count = f"{len(judged)} regimes" if len(judged) > 1 else "1 regime"
    kind = "budget" if subject.options.budget is None else "fixed tolerance"
    return Answer(Status.PASS, f"Within {kind} in {count}; the worst used {worst['score']:.0%}.", worst | evidence)


def _chosen(subject: Subject) -> Iterator[Regime]:
    options, arguments = subject.options, subject.signature.arguments
    small = _working_set(subject)
    fewer = small is not arguments
    small = regimes.without_nans(small)
    every = [
        regimes.given(arguments),
        *(_noting_size(r, fewer) for r in regimes.value_regimes(small, options.seed)),
        *(_noting_size(r, fewer) for r in layouts.stride_regimes(small)),
        *layouts.shape_regimes(small),
    ]
    wanted = options.regimes
    if wanted is None:
        # A hand-picked tolerance was picked for values of the given size.
        wanted = FAMILIES if options.budget is None else ("given", "strides", "shape")
    for name in set(wanted) - {*FAMILIES, *(regime.name for regime in every)}:
        raise UsageError(f"There is no regime {name!r}. Name one from a finding, or one of {', '.join(FAMILIES)}.")
    yield from (regime for regime in every if regime.name in wanted or regime.family in wanted)


def _working_set(subject: Subject) -> Sequence[Argument]:
    """Large arguments are judged in full as given, and with fewer rows in the other regimes."""
    for arguments in layouts.working_sets(subject.signature.arguments):
        tensors = [a.tensor for a in arguments]
        try:
            subject.reference.expect(tensors)
            subject.run(tensors)
        except Exception:  # One of the two needs its full size.
            continue
        return arguments
    return subject.signature.arguments


def _noting_size(regime: Regime, fewer: bool) -> Regime:
    return replace(regime, means=f"{regime.means}, on fewer rows") if fewer else regime


def _is_refusal(error: Exception, regime: Regime) -> bool:
    # An assertion that trips on ordinary finite values is the kernel noticing its own fault.
    if regime.family not in ("strides", "shape") and regime.planted is None:
        return False
    return not regime.must_accept or isinstance(error, _REFUSALS) or bool(_REFUSAL_TEXT.search(str(error)))


def _is_biased(trial: Trial) -> list[tuple[int, int]]:
    """The outputs, and the direction (away from zero, or upward), in which the mean error stands out."""
    return [
        (i, way)
        for i, (verdict, budget) in enumerate(zip(trial.verdicts, trial.budgets, strict=True))
        for way, bias in enumerate(verdict.bias)
        if abs(bias) > max(_BIAS_LIMIT, SPREADS / 2 * budget.bias_spread)
    ]


def _persistent_bias(subject: Subject, trial: Trial, outcome: Outcome) -> Fault | None:
    """A bias fails if it survives every redrawing of the roundings."""
    # A bias that the reference shares comes from a rounding that it asks for.
    suspects = [
        (i, way) for i, way in _is_biased(trial) if trial.reference_bias(i)[way] / trial.verdicts[i].bias[way] < 0.5
    ]
    if not suspects:
        return None
    outputs = [output.clone() for output in outcome.outputs]
    history, redrawn = [trial], any(a.free for a in subject.signature.arguments)
    for tensors in regimes.redraws(_working_set(subject), _REDRAWS):
        try:
            again = subject.trial(trial.regime, tensors)
            again.expectation.oracle.first_look()
            again.fault_in(subject.run(tensors).outputs)
        except Exception:  # Rescaled arguments are not accepted, so the suspicion cannot be confirmed.
            return None
        if len(again.verdicts) != len(trial.verdicts):
            return None
        history.append(again)
    for i, way in sorted(suspects, key=lambda suspect: -abs(trial.verdicts[suspect[0]].bias[suspect[1]])):
        biases = [t.verdicts[i].bias[way] for t in history]
        spread = SPREADS * trial.budgets[i].bias_spread
        limit = _BIAS_LIMIT + spread / len(biases) ** 0.5 if redrawn else BIAS_LIMIT + spread
        score = abs(sum(biases)) / len(biases) / limit
        if score > 1 and min(biases) * max(biases) > 0:
            verdict = replace(
                trial.verdicts[i], fault="bias", score=score, scores=trial.verdicts[i].scores | {"bias": score}
            )
            return Fault(*describe_failure(verdict, outputs[i], trial.budgets[i], subject.names[i]))
    return None


def _regime_evidence(regime: Regime) -> dict[str, Any]:
    return {"regime": regime.name, "regime_means": regime.means}


def _failure(subject: Subject, trial: Trial, fault: Fault) -> Answer:
    evidence: dict[str, Any] = fault.evidence | _regime_evidence(trial.regime) | {"notes": subject.reference.notes}
    evidence["shapes"] = [list(x.shape) for x in trial.tensors]
    if trial.regime.family == "shape":
        evidence["regime_means"] += f": {', '.join(map(str, evidence['shapes']))}"

    if "score" in evidence and evidence["fault"] != "bias" and _passes_next_time(subject, trial):
        evidence["notes"].append("the same call was right the next time, so this is a rare glitch")
        evidence["glitch"] = True
    elif trial.regime.family in ("scale", "offset", "special") and evidence["fault"] != "reused_output":
        evidence["notes"].append("if such values can never occur, narrow the argument with `domains`")
    return Answer(Status.FAIL, fault.message, evidence, trial.tensors)


def _passes_next_time(subject: Subject, trial: Trial) -> bool:
    try:
        return subject.fault_in(trial, subject.run(trial.tensors)) is None
    except Exception:
        return False
