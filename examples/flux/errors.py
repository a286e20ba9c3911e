"""How the example's two commands start and end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import click

from opassay import UsageError
from opassay.data.errors import brief


@contextmanager
def reported() -> Iterator[None]:
    """As in opassay itself, exit status 1 means that a check failed, so nothing else may end with it."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        for package in ("diffusers", "transformers"):
            if not find_spec(package):
                raise UsageError(f'{package} is not installed. In the clone, run: pip install ".[cpu,models]"')
        yield
    except KeyboardInterrupt:
        click.echo("\nInterrupted.", err=True)
        raise click.exceptions.Exit(130) from None
    except Exception as error:
        if os.environ.get("OPASSAY_TRACEBACK"):
            raise
        click.echo(f"error: {sentence(error)}", err=True)
        raise click.exceptions.Exit(2) from None


def sentence(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if isinstance(error, OSError):
        return f"{brief(error)}. Give folders that can be written, on a disk with room."
    return f"It broke: {type(error).__name__}: {brief(error)}. OPASSAY_TRACEBACK=1 shows where."


def quieten_libraries() -> None:
    """What their warnings and progress bars would say of a bad folder, `source.py` raises."""
    for name in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
