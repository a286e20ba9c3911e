"""What `check` and `triage` do alike for a torch program."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opassay.engine.program_job import ProgramJob
    from opassay.engine.program_request import ProgramRequest
    from opassay.runners.backends import Backend


@contextmanager
def program_job(
    request: "ProgramRequest", backend: str | None, timeout: float, progress: Callable[[str, float | None], None]
) -> Iterator[tuple["ProgramJob", "Backend | None"]]:
    from opassay.engine.program_request import BUILDER
    from opassay.runners.backends import Backend, default_backend
    from opassay.runners.child import Child

    with ExitStack() as stack:
        runner = None
        if "export" in request.builds:
            runner = stack.enter_context(closing(Backend(backend or default_backend(), timeout)))
        # Inductor's cache lies in the temporary folder, and a child's own would be empty every time.
        builder = stack.enter_context(closing(Child(BUILDER, {"TMPDIR": tempfile.gettempdir()})))
        progress("starting torch", None)
        from opassay.engine.program_job import ProgramJob

        yield stack.enter_context(closing(ProgramJob(request, runner, builder, timeout, progress))), runner
