"""Gets the outputs that are to be judged, from a backend or from files, and sees whether they are steady."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from opassay.checks.answer import Answer
from opassay.checks.stability import check_backend_stability
from opassay.data.errors import UsageError
from opassay.data.findings import Finding, Status
from opassay.data.model_file import invalidity
from opassay.data.regions import Region, carried_over, everywhere
from opassay.engine.model_setup import Setup
from opassay.engine.request import Feeds, Request
from opassay.oracle.graph.truth import Progress
from opassay.runners.backends import Backend
from opassay.runners.child import Breakdown
from opassay.runners.protocol import Placement, Refusal, device_name
from opassay.runners.recompiling import recompiled


@dataclass(frozen=True)
class Results:
    """What one runner produced: its outputs for each set of inputs, or why there are none."""

    variant: dict[str, str]
    outputs: Sequence[Feeds] = ()
    placement: Placement | None = None
    trouble: Answer | None = None
    region: Region | None = None
    """What a device computed in its own format, in the model that gives the truth."""


def stored_results(setup: Setup) -> list[Results]:
    region = everywhere(setup.device_format.name, setup.judged_by.proto) if setup.device_format else None
    variant = {"device": "unknown", "dtype": setup.precision_of(region).name}
    return [
        Results({"backend": runner or "stored"} | variant, outputs, region=region)
        for runner, outputs in setup.request.stored.items()
    ]


def run_backend(setup: Setup, backend: Backend, progress: Progress) -> Results:
    provider = setup.request.provider
    variant = {"backend": backend.name, "device": device_name(provider), "dtype": setup.format.name}
    progress(f"running {backend.name}", None)
    try:
        arrays, placement = backend.execute(setup.build, list(map(setup.subject_feeds, setup.request.iterations)))
    except Refusal as refusal:
        return Results(variant, trouble=_blame_model(setup.request) or Answer(Status.ERROR, str(refusal), {}))
    except Breakdown as breakdown:
        evidence = {"fault": breakdown.kind, "log": breakdown.log}
        failure = Answer(Status.FAIL, f"{backend.name} {breakdown}.", evidence)
        return Results(variant, trouble=_blame_model(setup.request) or failure)
    specs = setup.subject.outputs
    for outputs in arrays:
        if len(outputs) != len(specs):
            message = f"{backend.name} gives {len(outputs)} outputs, and the model has {len(specs)}."
            return Results(variant, trouble=Answer(Status.FAIL, message, {"fault": "outputs"}))
        for spec, array in zip(specs, outputs, strict=True):
            if array.dtype != spec.dtype:
                message = f"Output '{spec.name}' is {array.dtype}, and should be {spec.dtype}."
                return Results(variant, trouble=Answer(Status.FAIL, message, {"fault": "dtype"}))
    named = [{spec.name: array for spec, array in zip(specs, outputs, strict=True)} for outputs in arrays]
    region = placement.region
    if setup.device_format and not (region and region.format == setup.device_format.name):
        placement = replace(placement, fallback=f"{backend.name} computed nothing in {setup.device_format.name}")
    if region and setup.judged_by is not setup.subject:
        region = carried_over(region, setup.subject.proto, setup.judged_by.proto)
    variant |= {"device": placement.device, "dtype": setup.precision_of(region).name}
    return Results(variant, named, placement, region=region)


def stability(setup: Setup, backend: Backend, results: Results) -> Finding:
    request, feeds = setup.request, setup.subject_feeds(setup.request.iterations[0])
    # Where a compiler chooses each node's precision, the compiler has to be steady too.
    compiles = partial(recompiled, backend, setup.build, feeds) if results.region else None
    runs = partial(backend.digests, setup.build, feeds)
    answer = check_backend_stability(runs, request.repeats, request.fresh, compiles)
    evidence = answer.evidence | {"seed": request.seed, "replay": request.replay}
    return Finding(request.case, results.variant, "stability", answer.status, answer.message, evidence)


def _blame_model(request: Request) -> Answer | None:
    """A backend is not at fault for breaking on an invalid model. A rewrite that made it invalid is."""
    problem = invalidity(request.model)
    if problem and request.original:
        return Answer(Status.FAIL, f"The model is not valid ONNX: {problem}.", {"fault": "invalid"})
    if problem:
        raise UsageError(f"'{request.model.path}' is not valid ONNX: {problem}. Export it again.")
    return None
