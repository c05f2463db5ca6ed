"""The epilogue of a whole tile, which each warp stores through shared memory.

Where registers allow, the consumers hold a finished tile, rounded, and store it under the next tile's first
MMAs. Where they allow only part of that, the consumers store the rest at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Result
from gemmsmith.kernels.epilogue.loader import EpilogueInputs, EpilogueLoader
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.epilogue.store import SUBTILE_BYTES, OutputStore, SpareSlots, StoreMode, Subtiles
from gemmsmith.kernels.epilogue.tile_reduction import RunningRows
from gemmsmith.kernels.epilogue.warp_epilogue import WarpEpilogue
from gemmsmith.kernels.sm90.block import Block, sync_warpgroup
from gemmsmith.kernels.sm90.parts import Epilogue, EpilogueSpec, Mainloop, Scheduler, Work
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.warpgroup_store import WarpgroupStore
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.kernels.wgmma import MMA_M, WIDEST_MMA
from gemmsmith.lang import Arguments, Registers, Shared, Value, Var, when

_SPARE_REGISTERS = 40  # for addresses, counters and the epilogue's arithmetic
_SUBTILE_REGISTERS = 16  # each further output fills a subtile at the same time
_REDUCTION_REGISTERS = 8  # for each further reduction's states
_OPERAND_REGISTERS = 8  # more, if an epilogue reads arrays and rounding frees no registers

_subtiles = cache(Subtiles)


@dataclass(frozen=True)
class Staged(EpilogueSpec):
    output: Output
    store_mode: StoreMode
    slots: int = 1  # subtiles that each warp can have on their way out
    load_stages: int = 0  # subtiles of the epilogue's arrays that it can have on their way in

    def subtiles(self, t: Tiling) -> Subtiles:
        dtypes = tuple([x.dtype for x in self.output.outs])
        narrowest, is_16_bit = min(t.widths, default=None), all(x.itemsize == 2 for x in dtypes)
        by_warpgroup = self.store_mode == "transposed" and is_16_bit and t.is_plain and bool(t.widths)
        return _subtiles(dtypes, t.columns, t.mma_tiles, self.store_mode, narrowest, by_warpgroup)

    def inputs(self, t: Tiling) -> EpilogueInputs:
        return EpilogueInputs(self.output.inputs, t.columns, self.load_stages)

    def held(self, t: Tiling) -> range:
        """Return the subtiles that wait in registers for the next tile's MMAs."""
        count = len(self.subtiles(t).in_order)
        if t.ping_pong or t.block_n > WIDEST_MMA or t.types.is_fp8:  # whose MMAs leave no time to store
            return range(count, count)
        has_one_output = len(self.output.outs) + len(self.output.reductions) == 1
        # Holding only some float32 values, beside several main loops that decode, serialises the wgmmas.
        is_tight = t.codes and t.widths and any(x.dtype.itemsize == 4 for x in self.output.outs)
        choices = [0] if ((t.is_plain and has_one_output) or is_tight) and count else range(count)
        return range(next((first for first in choices if self._warps(t, first).fit), count), count)

    def warps(self, tiling: Tiling) -> Warps:
        tight = self._warps(tiling, self.held(tiling).start)
        if tiling.ping_pong and self.output.inputs and tight.fit and not tight.two_blocks_fit:
            return tight._replace(registers=tight.register_limit)  # its loads can use all that there are
        return tight

    def _warps(self, t: Tiling, first_held: int) -> Warps:
        outs = self.output.outs
        is_crowded = not t.types.is_plain and outs and outs[0].dtype.itemsize == 4 and self.output.inputs
        spare = _SPARE_REGISTERS + (_OPERAND_REGISTERS if is_crowded else 0)
        spare += _SUBTILE_REGISTERS * max(0, len(outs) - 1)
        spare += _REDUCTION_REGISTERS * max(0, len(self.output.reductions) - 1)
        if t.ping_pong and RunningRows.can_hold(self.output):  # it may run along strips
            spare += 2 * t.mma_tiles * RunningRows.kept_registers(self.output)
        return t.warps(self.subtiles(t).registers(first_held) + spare)

    def shared_bytes(self, tiling: Tiling) -> int:
        return 4 * tiling.consumers * (self.slots * SUBTILE_BYTES + self.inputs(tiling).warp_bytes)

    def arguments(self, tiling: Tiling, result: Result) -> dict[str, Argument]:
        return self.output.arguments(result) | self.subtiles(tiling).arguments(
            result.whole_outs, tiling.width
        )

    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue:
        warp, held = self.for_warp(mainloop, args, arrays, memory), self.held(mainloop.tiling)
        return _Deferred(warp, mainloop, held) if held else _Immediate(warp, mainloop)

    def for_warp(
        self,
        mainloop: Mainloop,
        args: Arguments,
        arrays: Arrays,
        memory: Shared,
        kind: type[OutputStore] = OutputStore,
    ) -> WarpEpilogue:
        t, block = mainloop.tiling, mainloop.block
        kind = WarpgroupStore if self.subtiles(t).by_warpgroup else kind
        store = kind(self.subtiles(t), args, arrays, block.warp_tile, memory, self.slots, block.columns)
        inputs = memory + block.consumer_warps * self.slots * SUBTILE_BYTES
        return WarpEpilogue(store, EpilogueLoader(self.inputs(t), arrays, block.warp_tile, inputs))


def _spare_slots(block: Block, store: OutputStore, first: int, is_last: Value | None) -> SpareSlots | None:
    """Give subtiles from `first` on the place of their warpgroup's rows of A, which no other one reads."""
    t, count = block.tiling, len(store.subtiles.in_order)
    # Their addresses take registers, which a warpgroup lacks if it has a whole tile and reads a matrix.
    if is_last is None or not t.widths or t.codes or (t.ping_pong and store.arrays.output.reads_matrix):
        return None
    tile_bytes = MMA_M * t.k_bytes
    mine = block.pipeline.data + (block.warpgroup * t.mma_tiles * tile_bytes + block.warp % 4 * SUBTILE_BYTES)
    places = [x * t.stage_bytes + i * tile_bytes for x in range(t.stages) for i in range(t.mma_tiles)]
    numbers = range(max(first, store.slots, count - len(places)), count)
    slots = {number: mine + place for number, place in zip(numbers, places, strict=False)}
    return SpareSlots(slots, is_last, partial(sync_warpgroup, block.warp))


class _Immediate(Epilogue):
    def __init__(self, warp: WarpEpilogue, mainloop: Mainloop) -> None:
        self.warp, self.mainloop = warp, mainloop
        # A narrow main loop leaves some accumulators alone. New ones would cost it the time to clear those.
        # But an epilogue that reads a matrix needs their registers.
        is_kept = mainloop.tiling.widths and not warp.store.arrays.output.reads_matrix
        self.acc = mainloop.accumulators() if is_kept else None

    def begin(self, work: Work) -> Sequence[Registers]:
        self.corner, acc = work.corner(), self.acc or self.mainloop.accumulators()
        self.warp.expect(self.corner)
        return acc

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        spare = _spare_slots(self.mainloop.block, self.warp.store, 0, work.is_last)
        self.warp.finish(acc, self.corner, spare=spare)

    def drain(self) -> None:
        self.warp.store.drain()


class _Deferred(Epilogue):
    def __init__(self, warp: WarpEpilogue, mainloop: Mainloop, held: range) -> None:
        self.warp, self.held, self.block = warp, held, mainloop.block
        self.held_tile, self.acc = Var(-1), mainloop.accumulators()

    def begin(self, work: Work) -> Sequence[Registers]:
        self.locate = work.locate
        self.warp.expect(work.corner())
        return self.acc

    def store_deferred(self, work: Work, k_tile: Value) -> None:
        """Store one subtile under each K tile. The last K tile takes all that are left."""
        with when((self.held_tile >= 0) & (k_tile < self.held.stop)):
            corner = self.locate(self.held_tile)
            for subtile in self.held:
                with when(k_tile == lang.minimum(subtile, work.k_tiles - 1)):
                    self.warp.store.send(subtile, corner)

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        self.warp.finish(acc, work.corner(), self.held.start)
        self.held_tile.set(work.tile)
        arrays = self.warp.store.arrays
        if arrays.inputs or arrays.partials:  # shows the compiler that it can use these registers for them
            for tile_acc in acc:
                tile_acc.fill(0)

    def drain(self) -> None:
        corner = self.locate(self.held_tile)
        spare = _spare_slots(self.block, self.warp.store, self.held.start, lang.lift(True))
        for subtile in self.held:
            self.warp.store.send(subtile, corner, spare)
        self.warp.store.drain()
