"""A stage as an ONNX graph: exported and fused at its first call, and checked on the inputs of its calls."""

import pkgutil
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opassay import Finding, Status, UsageError
from opassay.data.model_file import load_model
from opassay.data.plugins import entry_points
from opassay.data.speed import duration, thinned
from opassay.oracle.formats import BY_NAME
from opassay.oracle.graph.narrowing import narrow_model
from opassay.runners.backends import default_backend
from opassay.runners.protocol import Build, Refusal, Runner

from .commands import findings_of
from .exporting import Feeds, cached_path, export_stage
from .families import Stage
from .options import Options
from .source import Source
from .weights import share_weights

# It rounds after every node, as a GPU does. On a CPU, onnxruntime computes a 16-bit graph in fp32, and hides overflow.
FAITHFUL = "torch"


class NotFused(Exception):
    """The findings say why."""


@dataclass(frozen=True)
class _Files:
    exported: Path
    fused: Path


class Graphs:
    """One is loaded at a time, since the published stages do not fit in memory together."""

    def __init__(self, source: Source, options: Options, say: Callable[[str], None]) -> None:
        self._source, self._options, self._say = source, options, say
        self._files: dict[str, _Files] = {}
        self._fusing: dict[str, list[Finding]] = {}
        self._calls: dict[tuple[str, str], list[Feeds]] = defaultdict(list)
        self._loaded: dict[tuple[str, str], Runner] = {}
        self._scratch = ExitStack()
        self.backend = options.backend or default_backend()

    def run(self, dtype: str, stage: Stage, feeds: Feeds) -> list[np.ndarray]:
        """`dtype` is the image's."""
        dtype = dtype if stage.narrow else "fp32"
        self._calls[stage.name, dtype].append(feeds)
        if stage.name not in self._files:
            self.release()
            self._files[stage.name] = self._fused(stage, feeds)
        try:
            return self._runner(stage, dtype).run(feeds)
        except Refusal as refusal:
            raise UsageError(f"{stage.name} cannot run in {dtype}. {refusal}") from None

    def release(self) -> None:
        self._loaded.clear()
        self._scratch.close()

    def unreported(self) -> list[Finding]:
        """What fusing has found, for a run that stops before `checked` has given it."""
        return [finding for found in self._fusing.values() for finding in found]

    def checked(self, dtype: str) -> Iterator[list[Finding]]:
        """For each stage that has run in `dtype`, on its first call, its last, and some evenly between."""
        for stage in self._source.family.stages:
            self.release()
            if not (calls := self._calls.get((stage.name, dtype))):
                continue
            files, found = self._files[stage.name], self._fusing.pop(stage.name, [])
            chosen = np.unique(np.linspace(0, len(calls) - 1, self._options.check_steps).round().astype(int))
            # `fuse` has checked the first call. But it excuses a backend that is wrong on the original too.
            ours = {"backend": self.backend, "device": self._options.device, "dtype": dtype}
            if len(chosen) > 1 or not any(each.variant == ours and each.status is Status.PASS for each in found):
                self._say(f"checking {stage.name} in {dtype}, on {len(chosen)} of its {len(calls)} calls")
                words = ["--against", files.exported] if dtype == "fp32" else ["--dtype", dtype]
                words += ["--inputs", self._stored(stage, dtype, [calls[i] for i in chosen])]
                words += ["--backend", self._backend_for(dtype), "--provider", self._options.device]
                found = [each for each in found if each.check == "structure"]
                found += self._findings(stage, "check", files.fused, *words)
            if dtype == "fp32" and self._options.benchmark_runs and found[-1].status is Status.PASS:
                found.append(self._timed(stage, calls[0], found[-1]))
            yield found

    def _fused(self, stage: Stage, feeds: Feeds) -> _Files:
        """It is done anew each time, since the passes are what is under test."""
        passes, exported = self._options.passes, cached_path(self._source, stage, feeds, self._options.compile_dir)
        if not exported.exists():
            self._say(f"exporting {stage.name} to {exported}")
            export_stage(self._source, stage, feeds, exported)
        self._say(f"fusing {stage.name}")
        # A stored run names this file, so a run with other passes must not replace it.
        fused = exported.with_suffix(f".{re.sub(r'[^-A-Za-z0-9]', '_', passes or 'fused')}.onnx")
        words = ["-o", fused, "--inputs", self._stored(stage, "fp32", [feeds]), "--backend", self.backend]
        found = self._findings(stage, "fuse", exported, *words, *(["--passes", passes] if passes is not None else []))
        self._fusing[stage.name] = found
        if any(finding.status in (Status.FAIL, Status.ERROR) for finding in found):
            raise NotFused(f"The fused {stage.name} did not pass its check, so no image was made.")
        share_weights(fused, exported)
        return _Files(exported, fused)

    def _findings(self, stage: Stage, *words: object) -> list[Finding]:
        found = findings_of(*words, "--timeout", self._options.timeout)
        return [replace(finding, case=f"{self._source.name}/{stage.name}") for finding in found]

    def _stored(self, stage: Stage, dtype: str, calls: list[Feeds]) -> Path:
        """They stay, for the replay of a failure and for triage."""
        folder = self._options.output_dir / "inputs" / f"{stage.name}-{dtype}"
        shutil.rmtree(folder, ignore_errors=True)
        for i, feeds in enumerate(calls):
            (folder / f"test_data_set_{i}").mkdir(parents=True)
            for name, x in feeds.items():
                np.save(folder / f"test_data_set_{i}" / f"{name}.npy", x)
        return folder

    def _backend_for(self, dtype: str) -> str:
        return self.backend if dtype == "fp32" else FAITHFUL

    def _runner(self, stage: Stage, dtype: str) -> Runner:
        if (stage.name, dtype) not in self._loaded:
            self.release()
            path = self._files[stage.name].fused
            if dtype != "fp32":  # The same conversion as `opassay check --dtype` makes.
                folder = self._scratch.enter_context(tempfile.TemporaryDirectory(prefix=".narrow-", dir=path.parent))
                path = narrow_model(load_model(path), BY_NAME[dtype], Path(folder))[0].path
            backend = pkgutil.resolve_name(entry_points("opassay.backends")[self._backend_for(dtype)])
            self._loaded[stage.name, dtype] = backend(Build(path.absolute(), dtype, self._options.device))
        return self._loaded[stage.name, dtype]

    def _timed(self, stage: Stage, feeds: Feeds, accuracy: Finding) -> Finding:
        runner, samples = self._runner(stage, "fp32"), []
        runner.run(feeds)
        for _ in range(self._options.benchmark_runs):
            start = time.perf_counter()
            runner.run(feeds)
            samples.append(time.perf_counter() - start)
        seconds, batch = statistics.median(samples), len(feeds[stage.first_input])
        evidence = {"seconds": seconds, "samples": thinned(samples), "rounds": len(samples), "batch": batch}
        return Finding(accuracy.case, accuracy.variant, "speed", Status.PASS, f"{duration(seconds)} a call.", evidence)
