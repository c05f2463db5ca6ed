"""Several threads share one sum, and then add up their shares in a fixed order.

The thin kernel shares a tile's K in this way. The kernel in this file shares the parts of a split K.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.operators import working_dtype
from gemmsmith.core.problem import Matrix, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, I64, Arguments, Program, Var, loop, when
from gemmsmith.lang.deferred import defer

THREADS = 256
MOST_TASKS = 2**31 - THREADS
_SHUFFLED_BITS = 5  # 32 neighbouring threads are in one warp on every GPU
_WIDEST_WARP = 64
_PARTS_IN_FLIGHT = 8  # for each thread
_ENOUGH_THREADS = 2**17  # to keep any GPU's memory busy


class Lanes:
    """The threads that share a task. Some bits of a thread's index give its lane, and the others its task."""

    def __init__(self, args: Arguments) -> None:
        self.bits, self.shift = args.scalar("lane_bits", I32), args.scalar("lane_shift", I32)
        thread, tasks, in_block = lang.thread_index(), args.scalar("tasks", I32), THREADS >> self.bits
        self.count = 1 << self.bits
        self.own = (thread >> self.shift) & (self.count - 1)
        place = lang.where(self.shift == 0, thread >> self.bits, thread & (in_block - 1))
        number = lang.block_index() * in_block + place
        self.has_task, self.task = number < tasks, lang.minimum(number, tasks - 1)
        self.leads = self.has_task & (self.own == 0)

    @staticmethod
    def grid(tasks: int, count: int, are_adjacent: bool) -> tuple[int, dict[str, Argument]]:
        """Return the blocks and the arguments that give each task `count` lanes, a power of two."""
        shift = 0 if are_adjacent else (THREADS // count).bit_length() - 1
        arguments: dict[str, Argument] = {
            "tasks": tasks,
            "lane_bits": count.bit_length() - 1,
            "lane_shift": shift,
        }
        return ceil_div(tasks, THREADS // count), arguments

    def add(self, groups: Sequence[Sequence[Var]]) -> None:
        """Leave each variable's total in lane 0. The whole block must call this."""
        thread, stop = lang.thread_index(), self.shift + self.bits
        in_warp = lang.minimum(stop, _SHUFFLED_BITS)
        for bit in loop(self.shift, in_warp, unroll=1):
            for total in (x for group in groups for x in group):
                total.set(total + lang.shuffle(total, (thread ^ (1 << bit)) % _WIDEST_WARP))

        # The other lanes are in other warps, so their sums pass through shared memory, a group at a time.
        apart = 1 << lang.maximum(self.shift, in_warp)
        exchange = lang.shared(len(groups[0]) * THREADS, groups[0][0].dtype) + thread
        with when(apart < (1 << stop)):
            for group in groups:
                for i, total in enumerate(group):
                    exchange[i * THREADS] = total
                lang.sync_block()
                with when(self.own == 0):
                    for other in loop(apart, 1 << stop, apart, unroll=1):
                        for i, total in enumerate(group):
                            total.set(total + exchange[i * THREADS + other])
                if group is not groups[-1]:
                    lang.sync_block()  # or the next group replaces this one before it is read


def launch(result: Result, parts: Sequence[Matrix]) -> Launch:
    """Add up each of `parts` over its first axis. Those sums are the epilogue's last accumulators."""
    firsts = [x.viewed(x.shape[1:], x.strides[1:]) for x in parts]
    result = result.with_matrices(result.outs, (*result.operands, *firsts), result.stored)
    result = result.transposed() if result.out.is_column_major else result
    out, count = result.out, parts[0].shape[0]
    elements = out.batches * out.rows * out.cols
    lanes = min(THREADS, ceil_div(count, _PARTS_IN_FLIGHT), ceil_div(_ENOUGH_THREADS, elements))
    blocks, arguments = Lanes.grid(elements, 1 << (lanes - 1).bit_length(), are_adjacent=False)
    arguments |= Output.arguments(result) | {"parts": count, "part_stride": parts[0].strides[0]}
    arguments |= Divisor.arguments("height", out.rows) | Divisor.arguments("width", out.cols)
    arguments |= {f"x{i}": x.region for i, x in enumerate(parts, start=len(result.operands) - len(parts))}
    output, own = Output.of(result, reads=1, writes=1), len(result.operands) - len(parts)
    sums = tuple(x._replace(varies_down=True) for x in output.operands[own:])  # even if there is one row
    output = replace(output, operands=output.operands[:own] + sums)
    return Launch(_program(output, len(parts)), blocks, arguments)


@cache
def _program(output: Output, accumulators: int) -> Program:
    return defer(partial(add_parts, output, accumulators), "add_parts", threads=THREADS)


def add_parts(output: Output, accumulators: int, args: Arguments) -> None:
    lanes, arrays = Lanes(args), Arrays(output, args)
    line, col = Divisor.declare(args, "width").divide(lanes.task)
    matrix, row = Divisor.declare(args, "height").divide(line)
    cursor = Cursor(arrays, Place(arrays.batch.indices(matrix), row, col))
    parts, stride = args.scalar("parts", I32), args.scalar("part_stride", I64)
    sources, dtype = arrays.operands[-accumulators:], working_dtype(output.acc_dtype)
    totals = [Var(0, dtype) for _ in sources]
    lang.allow_next_kernel()  # before the wait, since this kernel is too short to hide the next one's set-up
    lang.wait_for_previous_kernel()

    for first in loop(
        lanes.own, lang.where(lanes.has_task, parts, 0), lanes.count * _PARTS_IN_FLIGHT, unroll=1
    ):
        ahead = [first + lanes.count * i for i in range(_PARTS_IN_FLIGHT)]
        loaded = [[x.load(cursor.starts[x] + stride * i, 0, 0, i < parts)[0] for i in ahead] for x in sources]
        for total, values in zip(totals, loaded, strict=True):
            for value in values:
                total.set(total + value.to(dtype))
    lanes.add([totals])
    with when(lanes.leads):
        cursor.store_each(cursor.finish([[x] for x in totals]))
