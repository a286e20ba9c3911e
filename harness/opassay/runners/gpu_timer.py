"""Times a callable on a GPU, by events, from a cold L2 cache."""

import warnings
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opassay.runners.timers import Call, Timer

# More than the last-level cache of an H100 (50 MB), and as much as an MI300's.
_SCRUB_BYTES = 256 << 20
# A launch from Python takes 5 to 50 µs, so below this it is much of what events measure.
_TINY = 100e-6
# As torch's notes on CUDA graphs advise.
_CALLS_BEFORE_CAPTURE = 3


def on_gpu(result: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in tree_leaves(result))


@cache
def _scrub(device: int) -> torch.Tensor:
    return torch.empty(_SCRUB_BYTES, dtype=torch.uint8, device=f"cuda:{device}")


class GpuTimer(Timer):
    method = "events"
    _graph: "torch.cuda.CUDAGraph | None" = None

    def _batch(self, calls: int) -> float:
        """Clearing the cache also keeps the device busy while the host launches the call."""
        function = self._graph.replay if self._graph else self.function
        scrub = _scrub(torch.cuda.current_device())
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
        torch.cuda.synchronize()
        for start, end in events:
            scrub.zero_()
            start.record()
            function()
            end.record()
        torch.cuda.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in events)) / 1000

    def use_graph(self, wanted: bool) -> bool:
        self._graph = None
        if wanted and min(self.visit(1, _CALLS_BEFORE_CAPTURE)) < _TINY:
            self._graph = _captured(self.function)
        self.method = "CUDA graph" if self._graph else "events"
        return self._graph is not None


def _captured(function: Call) -> "torch.cuda.CUDAGraph | None":
    """None for a function that waits for the device, or whose work a graph does not see."""
    usual, side, mode = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(usual)
    try:
        with warnings.catch_warnings():
            # An empty graph would replay in no time, and make any two kernels alike.
            warnings.filterwarnings("error", message=".*Graph is empty")
            warnings.filterwarnings("ignore", message=".*debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")  # It is safer to find a wait here than inside a capture.
            try:
                with torch.cuda.stream(side):
                    for _ in range(_CALLS_BEFORE_CAPTURE):
                        function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                usual.wait_stream(side)
            with torch.cuda.graph(graph):
                function()
    except (RuntimeError, UserWarning):
        torch.cuda.set_stream(usual)
        return None
    return graph


def allocated_growth(function: Call) -> int:
    """The most device memory that torch's allocator hands out during a call."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    torch.cuda.synchronize()
    return int(torch.cuda.max_memory_allocated() - before)
