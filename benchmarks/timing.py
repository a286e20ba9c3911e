"""Times contenders in turn, in one process, so that the machine's moods fall on all of them alike."""

import ctypes
import random
import statistics
import sys
import time

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory():
    """onnxruntime reuses its outputs' memory, and torch pays for page faults. With this, nobody pays."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def on_cpu(function):
    time.sleep(0.01)  # The last contender's threads stop spinning,
    function()  # and this one's wake up.
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def on_gpu(function):
    """Device time from a cold L2 cache. Clearing it also lets the host run ahead, which hides the launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    scrub = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(4):
        scrub.zero_()
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def interleaved(contenders, clock, rounds):
    """The seconds of each contender in each round. The order is shuffled every round."""
    for function in contenders.values():
        for _ in range(3):
            function()
    names, shuffler = list(contenders), random.Random(0)
    samples = {name: [] for name in names}
    for _ in range(rounds):
        shuffler.shuffle(names)
        for name in names:
            samples[name].append(clock(contenders[name]))
    return samples


def ratio(samples, name, baseline):
    """The median over the rounds of one contender's time over another's."""
    return statistics.median(a / b for a, b in zip(samples[name], samples[baseline], strict=True))
