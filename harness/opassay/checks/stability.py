"""Stability of a torch callable: the same call, many times."""

from opassay.checks.answer import Answer
from opassay.checks.kernel_subject import Subject, crashed
from opassay.checks.kernel_trial import Fault
from opassay.data.findings import Status
from opassay.oracle.kernel.reference import same_bits


def check_stability(subject: Subject, repeats: int, bitwise: bool) -> Answer:
    """Every result must be in budget, and with `bitwise` must also equal the first."""
    trial, first, varied = subject.given, None, 0
    for repeat in range(1, repeats + 1):
        try:
            outcome = subject.run(trial.tensors)
        except Exception as error:
            return _glitch(subject, repeat, repeats, crashed(error))
        if first is not None and len(first) == len(outcome.outputs) and not outcome.mutated:
            if all(map(same_bits, first, outcome.outputs)):
                continue
            varied += 1
        fault = subject.fault_in(trial, outcome)
        if fault is None and varied and bitwise:
            message = "The result is in budget, but its bits differ from the first call's."
            fault = Fault(message, {"fault": "bits", "notes": ["if it may vary, declare deterministic=False"]})
        if fault:
            return _glitch(subject, repeat, repeats, fault)
        first = first or [output.clone() for output in outcome.outputs]
    outcome_text = f"stayed in budget; {varied} differed from the first" if varied else "gave the same bits"
    return Answer(Status.PASS, f"{repeats} calls {outcome_text}.", {"repeats": repeats, "varied": varied})


def _glitch(subject: Subject, repeat: int, repeats: int, fault: Fault) -> Answer:
    regime = subject.given.regime
    evidence = fault.evidence | {"repeat": repeat, "regime": regime.name, "regime_means": regime.means}
    return Answer(Status.FAIL, f"Call {repeat} of {repeats}: {fault.message}", evidence, subject.given.tensors)
