"""Recovery from a kernel's fault. A fault ruins the CUDA context, so later rows run in a new process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from gemmsmith import Params
from gemmsmith.bench.rows import Rival, Row
from gemmsmith.timing.torch_clocks import synchronize
from gemmsmith.tuning.processes import workers

MOST_RESTARTS = 3  # each takes seconds

_Result = TypeVar("_Result")


def _attempt(task: Callable[[], _Result]) -> tuple[_Result, bool]:
    """Return the result, and whether this process can still use the GPU."""
    result = task()
    try:
        synchronize()
    except RuntimeError:
        return result, False
    return result, True


class Recovery:
    """This runs picklable tasks in one process until a fault, and then in a new worker."""

    def __init__(self, *, in_worker: bool = False) -> None:
        self._worker: Executor | None = workers(1) if in_worker else None
        self._restarts, self._usable = 0, True

    def start(self, task: Callable[[], object]) -> Future[object]:
        """Start a task in the worker, and don't wait for it."""
        assert self._worker
        return self._worker.submit(task)

    def run(self, task: Callable[[], _Result]) -> _Result:
        if not self._usable and self._restarts < MOST_RESTARTS:
            self.close()
            self._worker, self._restarts = workers(1), self._restarts + 1
        try:
            result, self._usable = (
                self._worker.submit(_attempt, task).result() if self._worker else _attempt(task)
            )
        except BrokenExecutor:
            self._usable = False
            raise
        return result

    def row(self, measure: Callable[..., Row], *, triton: bool, candidates: Sequence[Params]) -> Row:
        """Measure a row. If a kernel faults, measure it again without the rivals, and mark them as failed."""
        row = self.run(partial(measure, triton=triton, candidates=candidates))
        if self._usable or not (triton or candidates):
            return row
        blamed = Rival(problem=f"failed: a kernel faulted in this row ({row.problem or 'after its race'})")
        row = self.run(measure)
        return replace(row, triton=blamed if triton else None, tuned=blamed if candidates else None)

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)
