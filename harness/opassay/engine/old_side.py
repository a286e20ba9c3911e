"""What the old side imports as it starts, so that it never runs the new code, even after a crash."""

from importlib import import_module

from opassay.engine.old_imports import redirect

redirect()
import_module("opassay.engine.timing_job")
