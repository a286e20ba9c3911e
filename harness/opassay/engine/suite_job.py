"""Runs the items of a suite. Kernels and backends each run in a child process."""

import shlex
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opassay.checks.kernel_subject import Options
from opassay.data.binding import bind_inputs
from opassay.data.cases import DTYPES, GraphCase, KernelCase
from opassay.data.errors import UsageError, brief
from opassay.data.findings import Finding, Status
from opassay.data.model_file import load_model
from opassay.engine.collect import Item
from opassay.engine.kernel_job import check_kernel
from opassay.engine.model_job import check_model
from opassay.engine.request import Request, gather_inputs
from opassay.oracle.formats import format_of
from opassay.runners.backends import Backend, NotInstalled
from opassay.runners.child import Breakdown, Child
from opassay.runners.protocol import Refusal

_KERNEL_ENTRY = "opassay.engine.suite_job:check_kernel_item"


@dataclass(frozen=True)
class Settings:
    paths: tuple[str, ...]
    device: str
    seed: int
    repeats: int
    timeout: float

    def replay(self, item: Item) -> str:
        device = [] if self.device == "cpu" else ["--device", self.device]
        return shlex.join(["opassay", "run", *self.paths, "-k", item.id, *device, "--seed", str(self.seed)])


class SuiteRun(ExitStack):
    """Keeps the child processes from one item to the next."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda needs a GPU, and torch finds none. Check the driver and torch's build.")
        self.settings = settings
        self._worker: Child | None = None
        self._backends: dict[str, Backend] = {}

    def check(self, item: Item) -> list[Finding]:
        case = item.resolve()

        def finding(status: Status, message: str, **evidence: Any) -> list[Finding]:
            variant = _variant(item, case, self.settings.device)
            return [Finding(item.case, variant, "accuracy", status, message, evidence)]

        try:
            if isinstance(case, GraphCase):
                return self._check_graph(item, case)
            self._worker = self._worker or self.enter_context(closing(Child(_KERNEL_ENTRY)))
            return self._worker.call(_KERNEL_ENTRY, item, self.settings, timeout=self.settings.timeout)
        except NotInstalled as error:
            return finding(Status.SKIP, str(error))
        except (UsageError, Refusal) as error:
            return finding(Status.ERROR, str(error))
        except Breakdown as error:
            status = Status.ERROR if error.kind == "exception" else Status.FAIL
            replay = self.settings.replay(item)
            return finding(status, f"The case {error}.", fault=error.kind, log=error.log, replay=replay)

    def _check_graph(self, item: Item, case: GraphCase) -> list[Finding]:
        settings = self.settings
        if settings.device == "cuda" and item.runner == "openvino":
            raise NotInstalled("OpenVINO does not run on CUDA.")
        if item.runner not in self._backends:
            self._backends[item.runner] = self.enter_context(closing(Backend(item.runner, settings.timeout)))
        backend = self._backends[item.runner]
        backend.require()
        with tempfile.TemporaryDirectory(prefix="opassay-") as folder:
            path = Path(folder) / "model.onnx"
            onnx.save(case.model(), path)
            model = load_model(path)
            notes: list[str] = []
            if case.inputs:
                iterations = [bind_inputs(case.inputs(), model.inputs, "the case's inputs", notes)]
            else:
                iterations = gather_inputs(model, (), (), settings.seed, notes)
            provider = None if settings.device == "cpu" else settings.device
            request = Request(
                item.case,
                model,
                iterations,
                settings.replay(item),
                dtype=item.dtype,
                provider=provider,
                seed=settings.seed,
                notes=notes,
            )
            return check_model(request, backend)


def _variant(item: Item, case: KernelCase | GraphCase, device: str) -> dict[str, str]:
    if isinstance(case, GraphCase):
        return {"backend": item.runner, "device": device, "dtype": item.dtype}
    variant = {"candidate": item.runner, "backend": "torch", "device": device, "dtype": item.dtype}
    return variant if item.shape is None else variant | {"shape": f"shape{item.shape}"}


def check_kernel_item(item: Item, settings: Settings) -> list[Finding]:
    """Runs in the child."""
    case = item.resolve()
    assert isinstance(case, KernelCase)
    torch.manual_seed(settings.seed)
    try:
        args = case.inputs[item.shape or 0]()
    except Exception as error:
        raise UsageError(f"The case's `inputs` raised {type(error).__name__}: {brief(error)}. Mend it.") from error
    dtype = getattr(torch, DTYPES[item.dtype])

    def placed(x: Tensor) -> Tensor:
        return x.to(settings.device, dtype if format_of(x.dtype) and not x.is_complex() else x.dtype)

    result = check_kernel(
        case.candidates[item.runner],
        case.reference,
        tree_map_only(Tensor, placed, args if isinstance(args, tuple | list) else (args,)),
        Options(case.domains, case.budget, settings.seed),
        case=item.case,
        variant=_variant(item, case, settings.device),
        repeats=settings.repeats,
        bitwise=case.deterministic,
        replay=lambda _: settings.replay(item),
    )
    return list(result.findings)
