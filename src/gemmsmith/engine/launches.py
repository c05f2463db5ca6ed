"""The kernels of one call, and the scratch memory that passes between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal, TypeAlias

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.components.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels import elementwise, round_up

# What `out` shares with the inputs: nothing, exactly the elements of an epilogue's array, or anything else.
Overlap: TypeAlias = Literal["none", "in place", "any"]

_LINE_BYTES = 128  # of the L2. A box's row that straddles two costs two requests.


class Launches:
    """The addresses of its scratch buffers follow the call's own values."""

    def __init__(self, problem: Problem) -> None:
        self.first_scratch_slot = problem.result.out.slot + 1 + len(problem.result.number_slots)
        self.scratch_bytes: list[int] = []
        self.launches: list[Launch] = []
        self.steps: list[str] = []  # one for each launch, in words

    def _add(self, launch: Launch, purpose: str) -> None:
        program = launch.program
        self.launches.append(launch)
        self.steps.append(
            f"{program.name}: {purpose} ({launch.blocks:,} blocks of {program.threads} threads, "
            f"{program.shared_bytes:,} bytes of shared memory)"
        )

    def _copy(self, source: Matrix, target: Matrix, purpose: str) -> None:
        self._add(elementwise.launch(Result(target, elementwise.COPY, (source,))), purpose)

    def _scratch_rows(self, x: Matrix) -> Matrix:
        """A new row-major buffer of `x`'s shape, with rows that the copy engine can read."""
        itemsize = x.dtype.itemsize
        grain = _LINE_BYTES if x.cols * itemsize >= 16 * _LINE_BYTES else VECTOR_BYTES
        strides = [1, round_up(x.cols, grain // itemsize)]
        for size in reversed(x.shape[:-1]):
            strides.append(strides[-1] * size)
        self.scratch_bytes.append(strides.pop() * itemsize)
        slot = self.first_scratch_slot + len(self.scratch_bytes) - 1
        return Matrix(slot, x.dtype, x.shape, tuple(reversed(strides)))


class Recipe(ABC):
    """Stands in a call for its params, to run kernels other than the planner's. It must be hashable."""

    @abstractmethod
    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        """`gpu` is the label under which the tuner saves this device's winners."""
