"""A candidate and its reference, as the checks of a kernel use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from opassay.checks.kernel_trial import Fault, Trial
from opassay.data.cases import Fixed, Function
from opassay.data.errors import NoTruth, UsageError, brief
from opassay.oracle.kernel import layouts, regimes
from opassay.oracle.kernel.reference import Reference
from opassay.oracle.kernel.regimes import Argument, Regime
from opassay.runners.function import Outcome, Signature, call, flatten_outputs, private_copy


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

    @cached_property
    def working_set(self) -> Sequence[Argument]:
        """Large arguments are judged in full as given, and with fewer rows in the other regimes."""
        for arguments in layouts.working_sets(self.signature.arguments):
            tensors = [a.tensor for a in arguments]
            try:
                self.reference.expect(tensors)
                self.run(tensors)
            except Exception:  # One of the two needs its full size.
                continue
            return arguments
        return self.signature.arguments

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
