"""Keeps a process from outliving a parent that was killed."""

import ctypes
import sys

# From <linux/prctl.h>.
_PR_SET_PDEATHSIG = 1


def follow_parent(number: int) -> None:
    """This process gets the signal when the thread that started it ends. Only Linux offers that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
