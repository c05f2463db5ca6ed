"""The block-sparse kernel for sm_80 and later. A block of threads has one line and one strip of columns."""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.operands.strided import Operand, Window
from gemmsmith.kernels.schedulers.block_sparse import Bands, LineScheduler, block_of, lists_of
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm80.accumulators import Accumulators
from gemmsmith.kernels.sm80.mma import Mma, Stages
from gemmsmith.kernels.sm80.operands import Copier, Layout, Side
from gemmsmith.lang import I32, I64, Arguments, Global, Shared, Value, Var, loop, when
from gemmsmith.lang.deferred import program_of

_RUN = 8  # values in a copy


def launch(kernel: Mma, problem: Problem, bands: Bands) -> Launch:
    """The bands must have a block for each tile."""
    a = Side(problem.a.dtype, kernel.block_m, not problem.a.is_transposed, False)
    b = Side.of(problem.b.transposed(), kernel.block_n)
    block_cols, blocks = block_of(problem.a)[1], kernel.blocks_per_multiprocessor
    settings = kernel, a, b, Output.of(problem.result, reads=4, writes=4), block_cols
    name = f"sparse_mma_{a.dtype.name}_{kernel.block_m}x{kernel.block_n}x{block_cols}"
    program = program_of(gemm, *settings, name=name, threads=kernel.threads, blocks_per_sm=blocks)
    arguments = {
        **bands.arguments(problem.a),
        **Output.arguments(problem.result),
        **Operand.arguments("b", problem.b.transposed()),
        "values": lists_of(problem.a).values.region,
        "k": problem.k,
    }
    return Launch(program, bands.all_clusters, arguments)


def _copy_part(to: Shared, layout: Layout, values: Global, start: Value, pitch: int, threads: int) -> None:
    """Copy a part of a sparse block, whose lines are `pitch` values apart."""
    abreast, thread = layout.width // _RUN, lang.thread_index()
    line, col = thread // abreast, thread % abreast * _RUN
    with when(line < layout.lines):
        for lines in range(0, layout.lines, threads // abreast):
            run = layout.moved(to, layout.byte(line, col), lines, 0)
            lang.copy_async(run, values, start + ((line + lines) * pitch + col), 2 * _RUN)


def gemm(kernel: Mma, a: Side, b: Side, output: Output, block_cols: int, args: Arguments) -> None:
    """`block_cols` is the width of a sparse block, along K."""
    tile, block_k, stages, parts = kernel.tile, kernel.block_k, kernel.stages, block_cols // kernel.block_k
    arrays = Arrays(output, args)
    lines, whole_k = LineScheduler(args, arrays.batch), args.scalar("k", I32)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    turns, work = lines.tile_of(lang.block_index(), lang.lift(0))
    corner = Place(arrays.batch.indices(work.batch), work.line * tile.block_m, work.strip * tile.block_n)
    window = Window(arrays, corner, arrays.rows, arrays.cols, lang.lift(0), whole_k)
    values = args.pointer("values", a.dtype)

    shared = Stages(kernel, a, b)
    memory, a_bytes, stage_bytes = shared.memory, shared.b_start, shared.bytes
    b_in = Copier("b", shared.b, tile.threads, args, window)
    a_out, b_out = shared.fragments()
    pitch, along = (block_cols, 1) if a.runs_along_k else (tile.block_m, tile.block_m)
    k_tiles = work.length * parts
    number, place = (Var(x) for x in lines.entry(work.start))

    def fetch(k_tile: Value, stage: Value) -> None:
        with when(k_tile < k_tiles):
            inner = k_tile % parts * block_k
            start = place.to(I64) * (tile.block_m * block_cols) + inner * along
            k = number * block_cols + inner
            _copy_part(memory + stage, shared.a, values, start, pitch, tile.threads)
            b_in.copy(memory + stage + a_bytes, k, window.stop - k)
        lang.copy_async_commit()
        coming = lines.entry(work.start + (k_tile + 1) // parts)
        number.set(coming[0])
        place.set(coming[1])

    with when(turns > 0):
        for k_tile in loop(0, stages - 1, unroll=1):
            fetch(k_tile, k_tile * stage_bytes)
        acc = Accumulators(tile, kernel.sum_dtype, a.dtype, b.dtype)
        reading, filling = Var(0), Var((stages - 1) * stage_bytes)
        for k_tile in loop(0, k_tiles, unroll=1):
            lang.copy_async_wait(stages - 2)
            lang.sync_block()  # a wait covers only a thread's own copies. This also frees a stage.
            fetch(k_tile + (stages - 1), filling)
            for k in range(0, block_k, kernel.mma_k):
                stage = memory + reading
                acc.add_product(
                    a_out.load(stage, k, kernel.mma_k), b_out.load(stage + a_bytes, k, kernel.mma_k)
                )
            filling.set(reading)
            reading.set(shared.after(reading))
        shared.store(acc, window)
