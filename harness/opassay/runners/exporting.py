"""Exports a torch module to ONNX."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


def export(
    module: torch.nn.Module, args: Sequence[Any], path: Path, names: Sequence[str] | None = None, **options: Any
) -> None:
    """`names` are those of the inputs. The weights go beside `path`, so that their size has no limit."""
    loggers = {
        log: log.level for log in map(logging.getLogger, ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"))
    }
    try:
        for log in loggers:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(module, tuple(args), input_names=names, dynamo=True, verbose=False, **options)
    finally:
        for log, level in loggers.items():
            log.setLevel(level)
    assert program is not None
    program.save(path, external_data=True)
