"""The kernels of one call, in order: any packing, the product, and a copy if `out` overlaps an input."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, TypeAlias

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.components.params import Params
from gemmsmith.components.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels import elementwise, round_up
from gemmsmith.kernels.batches import fits_copy_engine
from gemmsmith.planning.planner import Choice, choose

# What `out` shares with the inputs: nothing, exactly the elements of an epilogue's array, or anything else.
Overlap: TypeAlias = Literal["none", "in place", "any"]

_SHORT_ROW = 64  # elements. Padding would swell a copy of shorter rows, so it is made of columns.
_LINE_BYTES = 128  # of the L2. A box's row that straddles two costs two requests.


class Schedule:
    """The addresses of its scratch buffers follow the call's own values."""

    def __init__(self, problem: Problem, device: Device, pins: Params, overlap: Overlap = "none") -> None:
        result = problem.result
        self.first_scratch_slot = result.out.slot + 1 + len(result.number_slots)
        self.scratch_bytes: list[int] = []
        self.launches: list[Launch] = []
        self.steps: list[str] = []  # one for each launch, in words
        self.choice: Choice | None = None
        if 0 in result.out.shape:
            return
        if overlap == "any":
            result = replace(result, out=self._scratch_like(result.out))
        result = replace(result, in_place=overlap == "in place")
        if problem.k == 0:
            self._add(elementwise.launch(result), "the epilogue of zeros, since K is 0")
        else:
            self.choice = choose(
                Problem(self._readable(problem.a, "a"), self._readable(problem.b, "b"), result), device, pins
            )
            self._add(self.choice.launch, "the product and its epilogue")
        if overlap == "any":
            self._copy(result.out, problem.result.out, "copy the result into out, which overlaps an input")

    def _add(self, launch: Launch, purpose: str) -> None:
        program = launch.program
        self.launches.append(launch)
        self.steps.append(
            f"{program.name}: {purpose} ({launch.blocks:,} blocks of {program.threads} threads, "
            f"{program.shared_bytes:,} bytes of shared memory)"
        )

    def _copy(self, source: Matrix, target: Matrix, purpose: str) -> None:
        self._add(elementwise.launch(Result(target, elementwise.COPY, (source,))), purpose)

    def _readable(self, x: Matrix, name: str) -> Matrix:
        if fits_copy_engine(x) or fits_copy_engine(x.transposed()):
            return x
        # Copy each distinct matrix and row once. The copy engine can repeat them, but not a row's elements.
        is_turned = x.runs_down or (x.strides[-1] == 0 and x.strides[-2] != 0)
        length, count = (x.rows, x.cols) if is_turned else (x.cols, x.rows)
        if length < min(count, _SHORT_ROW) and 0 not in x.strides[-2:]:
            is_turned = not is_turned
        source = x.transposed() if is_turned else x
        outer = (
            size if stride else 1 for size, stride in zip(source.shape[:-1], source.strides, strict=False)
        )
        distinct = replace(source, shape=(*outer, source.cols))
        packed = self._scratch_rows(distinct)
        self._copy(distinct, packed, f"copy {name}, whose address or strides aren't multiples of 16 bytes")
        packed = replace(packed, shape=source.shape)
        return packed.transposed() if is_turned else packed

    def _scratch_like(self, x: Matrix) -> Matrix:
        return self._scratch_rows(x.transposed()).transposed() if x.runs_down else self._scratch_rows(x)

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
