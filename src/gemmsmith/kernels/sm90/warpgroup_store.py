"""The store of a transposed tile of 16-bit values, in whole lines.

A warp's 16 rows would be only 32 bytes of each line of a column-major result. So a warpgroup's four slots
together hold 64 columns of all its 64 rows, and each warp has TMA store 16 of those columns.
"""

from __future__ import annotations

from typing import Any

from gemmsmith import lang
from gemmsmith.kernels import batches
from gemmsmith.kernels.epilogue.store import SUBTILE_BYTES, SUBTILE_ROWS, OutputStore, SpareSlots, swizzled
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import sync_warpgroup
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import otherwise, when


class WarpgroupStore(OutputStore):
    slot_pitch = 4 * SUBTILE_BYTES

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.memory += self.tile.warp % 4 * ((1 - self.slots) * SUBTILE_BYTES)

    def send(self, number: int, corner: Place, spare: SpareSlots | None = None) -> None:
        subtile, lane, first = self.subtiles.in_order[number], self.lane, self.tile.warp % 4 * SUBTILE_ROWS
        values, (whole, strides) = self.held[subtile.out, subtile.mma_tile], self.maps[subtile.out]
        assert self.columns is not None
        slot = self._free_slot(number, spare).view(values.dtype)
        with self._if_used(subtile):
            sync_warpgroup(self.tile.warp)  # now the other warps' slots are free too
            to = swizzled(slot + first * -MMA_M, MMA_M, lane // 16 * 8 + lane % 8, first + (lane & 8))
            for start in range(subtile.start, subtile.stop, 16):
                pairs = [values.registers[start // 4 + i] for i in range(4)]
                lang.store_matrices(to + (start - subtile.start) * MMA_M, pairs, transposed=True)
            lang.fence_async_proxy()  # or TMA reads stale bytes
            sync_warpgroup(self.tile.warp)
        with when(lang.elect_one()):
            col, row = subtile.start + first, corner.row + self.tile.first_row(subtile.mma_tile) - first
            place = batches.offset(corner.batch, strides), corner.col + col, row
            with when(col + SUBTILE_ROWS <= self.columns):
                lang.tma_store(whole, place, slot)
            with otherwise(), when(col < self.columns):
                lang.tma_store(self.edge_maps[subtile.out], place, slot)
            lang.tma_commit()
