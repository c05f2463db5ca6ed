"""An operand's transform in the mma kernel.

An asynchronous copy passes no register, so each thread rewrites the runs that it copied, in the stage. It
may do so after its own wait, and the barrier that follows anyway publishes them.
"""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.core.problem import VECTOR_BYTES, Result
from gemmsmith.expression import costs
from gemmsmith.expression.form import Expression, parse
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm80.operands import Copier, Side
from gemmsmith.lang import BF16, F16, U32, Arguments, Index, Shared, Value, lift, loop, where

LONG = 16  # instructions for each element


def instructions(expression: Expression) -> int:
    return costs.instructions(step.operation for step in parse(expression.text).steps)


def prefix_of(name: str) -> str:
    return f"transform_{name}_"


def in_lines(transform: Result, side: Side) -> Result:
    """Return a transform, whose last axis is K, with a stage's lines as its rows."""
    return transform if side.runs_along_k else transform.transposed()


def output_of(transform: Result) -> Output:
    return Output.of(transform, reads=VECTOR_BYTES // transform.out.dtype.itemsize, writes=1)


class Transformer:
    def __init__(self, name: str, output: Output, copier: Copier, args: Arguments, window: Window) -> None:
        self.copier, self.window = copier, window
        self.arrays = Arrays(output, args, prefix_of(name), window.arrays.batch)

    def apply(self, stage: Shared, k: Index, valid_k: Value | None = None) -> None:
        """Transform the tile that starts `k` into the block's part of K. Past `valid_k`, it stays zeros."""
        copier = self.copier
        if instructions(self.arrays.output.expression) < LONG:
            self._rewrite(stage, k, valid_k, 0, copier.passes)
            return
        first = [(lines, cols) for lines, cols in copier.passes if lines == 0]
        # Unrolled, the passes would be interleaved until they spill.
        for line in loop(0, copier.layout.lines, copier.lines_at_once, unroll=1):
            self._rewrite(stage, k, valid_k, line, first)

    def _rewrite(
        self, stage: Shared, k: Index, valid_k: Value | None, line: Index, passes: list[tuple[int, int]]
    ) -> None:
        copier, layout = self.copier, self.copier.layout
        along_k = layout.side.runs_along_k
        row, own_k = (copier.row + line, copier.k) if along_k else (copier.row, copier.k + line)
        first = self.window.first + k + own_k
        corner = (row, first) if along_k else (first, row)
        cursor = Cursor(self.arrays, Place(self.window.corner.batch, *corner))
        for lines, cols in passes:
            run = layout.moved(stage + line * layout.pitch, copier.byte, lines, cols)
            [values] = cursor.finish([_load(run)], lines, cols)
            if valid_k is not None:  # the transform of 0 may be anything
                left, zero = valid_k - own_k, lift(0, values[0].dtype)
                values = [
                    where(left > (cols + i if along_k else lines), x, zero) for i, x in enumerate(values)
                ]
            _store(run, values)


def _load(run: Shared) -> list[Value]:
    if run.dtype in (F16, BF16):
        return [x for word in run.view(U32).load_vector(0, 4) for x in lang.unpack_pair(word, run.dtype)]
    return [*run.load_vector(0, VECTOR_BYTES // run.dtype.itemsize)]


def _store(run: Shared, values: list[Value]) -> None:
    if run.dtype in (F16, BF16):
        pairs = zip(values[::2], values[1::2], strict=True)
        run.view(U32).store_vector(0, [lang.round_pair(low, high, run.dtype) for low, high in pairs])
    else:
        run.store_vector(0, [x.to(run.dtype) for x in values])
