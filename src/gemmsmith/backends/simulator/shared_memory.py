"""A block's shared memory: its bytes, the last write of each, and the reads since.

An access is a vector of addresses, each a multiple of the access's width in bytes.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gemmsmith.backends.simulator.clocks import Clocks
from gemmsmith.backends.simulator.global_memory import PIECES
from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.vectors import every, greatest, least, some
from gemmsmith.lang.machine import CHUNK_BYTES
from gemmsmith.lang.program import Program, SharedArray
from gemmsmith.lang.types import I16, I32, U8, Array

BARRIER_BYTES = 8
_BANKS, _BANK_BYTES = 32, 4
_ANY_LAYOUT = -1  # marks a chunk that threads wrote, which has no TMA swizzle


class _Read(NamedTuple):
    time: int
    readers: Array | int  # a thread for each address, or one unit
    places: Array  # the addresses divided by the width
    width: int


class SharedMemory:
    def __init__(self, program: Program, clocks: Clocks) -> None:
        self.size, self.arrays, self.clocks = program.shared_bytes, program.shared_arrays, clocks
        chunks = -(-self.size // CHUNK_BYTES)
        self.bytes = np.zeros(chunks * CHUNK_BYTES, U8)
        self.swizzles = np.full(chunks, _ANY_LAYOUT, I16)  # the swizzle with which TMA wrote each chunk
        # History is kept by cells, which are as small as the narrowest access so far. Time 0 is never.
        self.cell_bytes = CHUNK_BYTES
        self.writer, self.written_at, self.read_at = np.zeros((3, chunks), I32)
        self.reads: list[_Read] = []
        self.barrier_mark = clocks.new_unit("Keep data in other bytes.")

    def array_at(self, address: int) -> SharedArray | None:
        return next((x for x in self.arrays if x.start <= address < x.stop), None)

    def name(self, address: int) -> str:
        """Return the element at that address, as a message shows it."""
        array = self.array_at(address)
        return array.element(address) if array else f"shared byte {address:,}"

    def load(self, threads: Array, addresses: Array, width: int, array: SharedArray | None) -> Array:
        places = self._places(addresses, width, threads, array)
        writers, times = self._last_writes(places, width)
        self._check_written(times, addresses, threads)
        self._check_order("read", threads, addresses, writers, times)
        return self._read(threads, places, width)

    def store(self, threads: Array, addresses: Array, data: Array, array: SharedArray | None) -> None:
        width = data.nbytes // len(addresses)
        places = self._places(addresses, width, threads, array)
        self._write(threads, threads[:, None], places, width)
        pieces, values = self.bytes.view(PIECES[width]), data.view(PIECES[width]).ravel()
        pieces[places] = values
        self.swizzles[addresses // CHUNK_BYTES] = _ANY_LAYOUT
        if pieces.take(places).tobytes() != values.tobytes():
            loser = int(np.argmax(pieces[places] != values))
            other = int(self.writer[addresses[loser] // self.cell_bytes])
            problem = (
                f"race on {self.name(addresses[loser])}: in the same instruction, "
                f"{self.clocks.name(other)} writes another value there"
            )
            raise self._hazard(problem, threads, loser)

    def hand_over(self, addresses: Array, width: int, writers: Array | int) -> None:
        """Record that `writers`, which is a unit or a column of threads, wrote these bytes just now."""
        places = addresses // width
        self._set(self.writer, places, width, writers)
        self._set(self.written_at, places, width, self.clocks.now)

    def reserve_barriers(self, threads: Array, addresses: Array, array: SharedArray | None) -> None:
        self._write(
            threads, self.barrier_mark, self._places(addresses, BARRIER_BYTES, threads, array), BARRIER_BYTES
        )

    def write_async(
        self, thread: Array, unit: int, chunks: Array, swizzle: int, data: Array, array: SharedArray | None
    ) -> None:
        """Write the data of a copy that `thread` starts.

        Others may touch it once `unit` is known to be finished.
        """
        places = self._places(chunks, CHUNK_BYTES, thread, array)
        self._write(thread, unit, places, CHUNK_BYTES)
        self.bytes.view(PIECES[CHUNK_BYTES])[places] = data.reshape(-1).view(PIECES[CHUNK_BYTES])
        self.swizzles[places] = swizzle

    def read_async(
        self, threads: Array, unit: int, chunks: Array, swizzle: int, array: SharedArray | None
    ) -> Array:
        """Read chunks through the async proxy for `unit`. All of `threads` start the read together."""
        places = self._places(chunks, CHUNK_BYTES, threads[:1], array)
        writers, times = self._last_writes(places, CHUNK_BYTES)
        self._check_written(times, chunks, threads[:1])
        clock, count = self.clocks.known_to_all(threads), self.clocks.threads
        if some(clock.take(writers) < times):
            for thread in threads[:, None]:
                self._check_order("read", thread, chunks, writers, times)
        clock[:count] = clock[count : 2 * count]
        if some(unfenced := clock.take(writers) < times):
            at, cell = np.argwhere(unfenced)[0]
            raise HazardError(
                f"missing proxy fence: this reads {self.name(chunks[at])} through the async proxy, which "
                f"may not see the write by {self.clocks.name(writers[at, cell])} at "
                f"{self.clocks.lines[times[at, cell]]}. Call `fence_async_proxy` between the two."
            )
        layouts = self.swizzles.take(places)
        if some(layouts != swizzle) and some(wrong := (layouts != swizzle) & (layouts != _ANY_LAYOUT)):
            at = np.argmax(wrong)
            raise HazardError(
                f"wrong swizzle: this reads {self.name(chunks[at])} with a swizzle of {swizzle} bytes, "
                f"and the copy at {self.clocks.lines[times[at, 0]]} wrote it with one of {layouts[at]}"
            )
        return self._read(unit, places, CHUNK_BYTES)

    def forget_reads_by_threads(self) -> None:
        """Drop the threads' reads.

        Call this only once every possible writer has waited for all the threads.
        """
        self.reads = [read for read in self.reads if isinstance(read.readers, int)]

    def _places(self, addresses: Array, width: int, threads: Array, array: SharedArray | None) -> Array:
        start, stop = (array.start, array.stop) if array else (0, self.size)
        if least(addresses) < start or greatest(addresses) + width > stop or some(addresses & width - 1):
            at = int(np.argmax((addresses < start) | (addresses + width > stop) | (addresses % width != 0)))
            address = int(addresses[at])
            if address % width:
                problem = (
                    f"misaligned access: {self.name(address)} doesn't start at a multiple of {width} bytes"
                )
            elif array:
                problem = out_of_bounds(array, address, width)
            else:
                problem = (
                    f"out of bounds: this touches {width} bytes at shared address {address:,}, "
                    f"and the block has {self.size:,}"
                )
            raise self._hazard(problem, threads, at)
        if width < self.cell_bytes:
            history = (self.writer, self.written_at, self.read_at)
            self.writer, self.written_at, self.read_at = (x.repeat(self.cell_bytes // width) for x in history)
            self.cell_bytes = width
        return (addresses >> width.bit_length() - 1).astype(np.intp, copy=False)

    def _get(self, history: Array, places: Array, width: int) -> Array:
        """Return a row for each place, with an element for each of its cells."""
        return history.reshape(-1, width // self.cell_bytes).take(places, axis=0)

    def _set(self, history: Array, places: Array, width: int, values: Array | int) -> None:
        # NumPy scatters whole rows several times faster as opaque items.
        rows = np.empty((1 if isinstance(values, int) else len(values), width // self.cell_bytes), I32)
        rows[...] = values
        item = PIECES[rows.strides[0]]
        history.view(item)[places] = rows.view(item)[:, 0]

    def _last_writes(self, places: Array, width: int) -> tuple[Array, Array]:
        return self._get(self.writer, places, width), self._get(self.written_at, places, width)

    def _read(self, readers: Array | int, places: Array, width: int) -> Array:
        self._set(self.read_at, places, width, self.clocks.now)
        self.reads.append(_Read(self.clocks.now, readers, places, width))
        return self.bytes.reshape(-1, width).take(places, axis=0)

    def _write(self, threads: Array, writers: Array | int, places: Array, width: int) -> None:
        """Check and note a write on behalf of `threads`: one for each place, or one for all."""
        earlier, times = self._last_writes(places, width)
        self._check_order("write", threads, places * width, earlier, times)
        self._set(self.writer, places, width, writers)
        self._set(self.written_at, places, width, self.clocks.now)
        read_at = self._get(self.read_at, places, width)
        if not some(was_read := read_at > times):
            return
        span = least(times[was_read]), greatest(read_at)
        first, last = (bisect_right(self.reads, time, key=attrgetter("time")) for time in span)
        clock = self.clocks.known_to_all(threads)
        for read in self.reads[first:last]:
            known = clock[read.readers]
            if (known if isinstance(read.readers, int) else least(known)) < read.time:
                self._check_overwrite(threads, places, width, read)

    def _check_overwrite(self, threads: Array, places: Array, width: int, read: _Read) -> None:
        """Check that the write just recorded is ordered after every read of the bytes that it overwrites."""
        overwritten = self._get(self.written_at, read.places, read.width) == self.clocks.now
        if not some(overwritten):
            return
        at = overwritten.nonzero()[0]
        writer_of = np.empty(len(self.writer), I32)  # a unit writes for the thread that started it
        self._set(writer_of, places, width, threads[:, None])
        writers = self._get(writer_of, read.places, read.width)[overwritten]
        readers = np.broadcast_to(read.readers, len(read.places))[at]
        if not (known := self.clocks.know(writers, readers, read.time)).all():
            i = int(np.argmin(known))
            problem = self._conflict("write", read.places[at[i]] * read.width, "read", readers[i], read.time)
            raise self._hazard(problem, writers, i)

    def _check_written(self, times: Array, addresses: Array, threads: Array) -> None:
        if not every(times):
            at, cell = np.argwhere(times == 0)[0]
            address = addresses[at] + cell * self.cell_bytes
            problem = f"uninitialised memory: this reads {self.name(address)}, which nothing wrote"
            raise self._hazard(problem, threads, at)

    def _check_order(self, verb: str, threads: Array, addresses: Array, writers: Array, times: Array) -> None:
        if some(times) and not every(known := self.clocks.know(threads[:, None], writers, times)):
            at, cell = np.argwhere(~known)[0]
            address = addresses[at] + cell * self.cell_bytes
            problem = self._conflict(verb, address, "write", writers[at, cell], times[at, cell])
            raise self._hazard(problem, threads, at)

    def _conflict(self, verb: str, address: int, earlier: str, agent: int, time: int) -> str:
        line = self.clocks.lines[time]
        if agent < self.clocks.threads:
            return (
                f"race on {self.name(address)}: nothing orders this {verb} after the {earlier} by "
                f"{self.clocks.name(agent)} at {line}. Put a barrier between them."
            )
        if agent == self.barrier_mark:
            conflict = f", which has been a barrier since {line}"
        else:
            conflict = f" while the {earlier} that started at {line} may still be in flight"
        return f"this {verb}s {self.name(address)}{conflict}. {self.clocks.remedy(agent)}"

    def _hazard(self, problem: str, threads: Array, at: int) -> HazardError:
        return HazardError(problem, int(threads[at % len(threads)]) % self.clocks.block_threads)


def out_of_bounds(array: SharedArray, address: int, width: int) -> str:
    count = (array.stop - array.start) // array.dtype.itemsize
    return (
        f"out of bounds: this touches {width} bytes at {array.element(address)}, and {array} has {count:,} "
        f"elements of {array.dtype}. Correct the index, or make the array larger."
    )


@lru_cache(maxsize=4096)
def bank_conflicts(lanes: Lanes, addresses: bytes, width: int) -> int:
    """Count the bank conflicts of an access.

    A warp's requests are served 128 bytes at a time, with one pass for each word that one bank must supply.
    """
    piece_bytes = max(width, _BANK_BYTES)
    pieces_per_pass = _BANKS * _BANK_BYTES // piece_bytes
    passes = lanes.threads // pieces_per_pass
    distinct = np.unique(passes << 32 | np.frombuffer(addresses, I32) // piece_bytes)
    banks = (distinct >> 32) * pieces_per_pass + distinct % pieces_per_pass
    demand = np.bincount(banks, minlength=(passes[-1] + 1) * pieces_per_pass).reshape(-1, pieces_per_pass)
    return int(np.maximum(demand.max(axis=1) - 1, 0).sum())
