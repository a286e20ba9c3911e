"""Backends with planted faults. Each negates its input, or fails to."""

import ctypes
import time

import numpy as np

from opassay.runners.protocol import Placement


class Honest:
    def __init__(self, build):
        pass

    def run(self, feeds):
        return [-feeds["x"]]

    def placement(self):
        return Placement("cpu")


class CrashesOnPositive(Honest):
    def run(self, feeds):
        if feeds["x"][0] > 0:
            ctypes.string_at(0)
        return super().run(feeds)


class Hangs(Honest):
    def __init__(self, build):
        time.sleep(600)


class Raises(Honest):
    def run(self, feeds):
        raise RuntimeError("lost the device")


class WrongDtype(Honest):
    def run(self, feeds):
        return [-feeds["x"].astype(np.float64)]


class WrongShape(Honest):
    def run(self, feeds):
        return [-feeds["x"][None]]


class FallsBack(Honest):
    def placement(self):
        return Placement("cpu", fallback="It ran on the CPU")
