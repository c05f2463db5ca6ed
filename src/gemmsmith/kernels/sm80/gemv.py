"""The kernel for a Codebook or a QuantizedWeight times up to 16 columns.

wgmma would make four lanes read the same codes, each for its own quarter. With `mma.sync` a lane can decode
any 16 bytes of a row, so long as it takes the same values of K from B. A block has a band of rows, its warps
take turns along K, and at the end it adds their sums in order.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import product
from operator import add
from typing import TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands import lookup
from gemmsmith.kernels.operands.decoders import (
    Decoder,
    FactorsAhead,
    ScaleRegion,
    decoder_for,
    pair_arguments,
)
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm80.gemv_operands import Shape, Stream
from gemmsmith.lang import F32, I32, Arguments, Program, Registers, Shared, Value, loop, when
from gemmsmith.lang.deferred import defer

_RUN = 4  # neighbours that a thread adds up and stores at once
_Accumulators: TypeAlias = dict[tuple[int, int], list[Value]]  # by each MMA's first row and column


@dataclass(frozen=True)
class Streaming:
    codes: Codes
    shape: Shape
    warps: int
    stream: type[Stream]
    least_bytes: int  # of shared memory, taken so that blocks which start early can't crowd together

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def stride(self) -> int:
        """The values of K that all the warps take in a step."""
        return 4 * self.shape.span * self.warps

    @property
    def scales_sums(self) -> bool:
        """Whether a step's sums are scaled, and not its weights. A warp's step must lie in one group."""
        return self.codes.name == "int4" and self.codes.span >= 4 * self.shape.span

    @property
    def data_bytes(self) -> int:
        acc_bytes = self.shape.block_n * (self.shape.block_m + 4) * F32.itemsize
        pipelines = self.warps * max(self.shape.stages * self.shape.stage_bytes, acc_bytes)
        return max(pipelines, self.least_bytes - self.codes.table_bytes)

    def launch(self, problem: Problem) -> Launch:
        """`problem` has no batches, and B is K-major."""
        result = problem.result.transposed()
        arguments = {
            **Output.arguments(result),
            **lookup.arguments("a", problem.a),
            **(pair_arguments("a", problem.a) if self.shape.neighbours else {}),
            **self.stream.arguments(self.shape, lookup.codes_of(problem.a), problem.b.transposed()),
        }
        program = _program(self, Output.of(result, reads=_RUN, writes=_RUN))
        return Launch(program, ceil_div(problem.m, self.shape.block_m), arguments)


@cache
def _program(kernel: Streaming, output: Output) -> Program:
    shape = kernel.shape
    name = f"streaming_{shape.dtype.name}_{kernel.codes.name}_{shape.block_m}x{shape.block_n}"
    return defer(partial(gemm, kernel, output), name, threads=kernel.threads)


def gemm(kernel: Streaming, output: Output, args: Arguments) -> None:
    memory, arrays, shape = lang.shared(kernel.data_bytes, align=1024), Arrays(output, args), kernel.shape
    decoder = decoder_for("a", kernel.codes, shape.dtype, args, neighbours=shape.neighbours)
    top, thread, zero = lang.block_index() * shape.block_m, lang.thread_index(), lang.lift(0)
    if shape.neighbours:  # the last block moves back inside the matrix
        top = lang.minimum(top, arrays.cols.to(I32) - shape.block_m)
    stream = kernel.stream(shape, args, memory, kernel.warps, top)
    decoder.prefetch(
        ScaleRegion(zero, top, shape.block_m, zero, zero + kernel.stride), thread, kernel.threads
    )
    if decoder.table:
        decoder.table.prefetch(thread)
    stream.prefetch(lang.warp_index() * (4 * shape.span))
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    acc = _multiply(kernel, decoder, stream)
    lang.sync_block()  # the accumulators take the stages' place
    _add_and_store(kernel, arrays, memory.view(F32), acc, top)


def _multiply(kernel: Streaming, decoder: Decoder, stream: Stream) -> _Accumulators:
    shape, stride, table = kernel.shape, kernel.stride, decoder.table
    downs, acrosses = range(0, shape.block_m, 16), range(0, shape.block_n, 8)
    first, stretch = lang.warp_index() * (4 * shape.span), min(shape.span, kernel.codes.span)
    fillers = min(256, kernel.threads, kernel.codes.table_bytes // VECTOR_BYTES)
    share, mine = table.read(fillers) if table else [], first + stream.quad * shape.span
    row, alongs = stream.top + shape.row_of(stream.line, 0), range(0, shape.span, stretch)
    for step in range(shape.stages):
        for number in range(len(shape.pieces)):
            stream.fetch(number, first + step * stride)
            if step == number == 0:  # the first codes needn't wait for the scales' addresses
                ahead = FactorsAhead(decoder, lang.lift(0), row, downs, alongs, mine)
        stream.advance()
    if table:
        with when(lang.warp_index() < fillers // 32):
            table.write(share)
        lang.sync_block()

    acc = {(y, x): Registers.filled(4, 0.0) for y in downs for x in acrosses}
    for k in loop(first, stream.k, stride, unroll=1):
        factors, b = ahead.take(), dict[int, list[Value]]()
        ahead.fetch(k - first + mine + stride)
        early = {place: x._replace(scale=None) if kernel.scales_sums else x for place, x in factors.items()}
        for number, piece in enumerate(shape.pieces):
            stream.wait(number)
            b = b or {across: stream.read_b(across) for across in acrosses}
            codes = {row: stream.read_codes(row) for down in piece for row in (down, down + 8)}
            terms = (
                {x: Registers.filled(4, 0.0) for x in product(piece, acrosses)} if kernel.scales_sums else {}
            )
            for pair, down in product(range(0, shape.span // 2, 2), piece):
                a = [
                    decoder.of_chunk(
                        codes[down + 8 * half], i, early[down, 2 * i // stretch * stretch].of_row(half)
                    )
                    for i in (pair, pair + 1)
                    for half in range(2)
                ]
                for across in acrosses:
                    lang.mma((terms or acc)[down, across], a, b[across][pair : pair + 2], shape.dtype)
            for (down, across), values in terms.items():
                pair_of_scales = factors[down, 0].scale
                assert pair_of_scales is not None
                scales = [x.to(F32) for x in lang.unpack_pair(pair_of_scales, shape.dtype)]
                for i, value in enumerate(values):
                    acc[down, across][i] = lang.fma(value, scales[i // 2], acc[down, across][i])
            # Only their use shows that the loads above have ended, and TMA can overtake one.
            lang.sync_warp()
            stream.fetch(number, k + shape.stages * stride)
        stream.advance()
    stream.drain()
    correction = ahead.correction()
    return {place: [x if correction is None else x * correction for x in own] for place, own in acc.items()}


def _add_and_store(kernel: Streaming, arrays: Arrays, memory: Shared, acc: _Accumulators, top: Value) -> None:
    thread, pitch, shape = lang.thread_index(), kernel.shape.block_m + 4, kernel.shape
    mine = memory + ((lang.warp_index() * shape.block_n + thread % 4 * 2) * pitch)
    for ((down, across), values), i in product(acc.items(), range(2)):
        first, second = ((across + i) * pitch + shape.row_of(thread % 32 // 4, down + x) for x in (0, 8))
        if shape.neighbours:
            mine.store_vector(first, values[i::2])
        else:
            mine[first], mine[second] = values[i::2]
    lang.sync_block()
    runs = shape.block_m // _RUN
    for run in loop(thread, runs * lang.minimum(arrays.rows, shape.block_n), kernel.threads, unroll=1):
        row, col = run // runs, run % runs * _RUN
        places = ((warp * shape.block_n + row) * pitch + col for warp in range(kernel.warps))
        parts = [memory.load_vector(place, _RUN) for place in places]
        cursor = Cursor(arrays, Place([lang.lift(0)] * arrays.batch.axes, row, top + col))
        with when(top + col >= lang.block_index() * shape.block_m):  # the block before has any other rows
            cursor.store_each(cursor.finish([[reduce(add, terms) for terms in zip(*parts, strict=True)]]))
