"""An instruction's meaning runs on a `Machine`, whose interface is here. The simulator implements it.

A meaning says which bytes go where. The machine holds the bytes, and knows who may touch them when.
An operand is a NumPy scalar, if every thread has the same, or a vector with one element for each thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from gemmsmith.lang.types import Array

WARP = 32  # threads, on NVIDIA. As an instruction's `together`, it stands for the machine's own width.
WARPGROUP = 128  # warpgroup instructions compile only for sm_90, not for later GPUs
TURING, AMPERE, ADA, HOPPER = 75, 80, 89, 90  # sm_75, sm_80, sm_89 and sm_90
CHUNK_BYTES = 16  # the unit of swizzles, and of everything that TMA and wgmma move

Handle: TypeAlias = Any  # the machine's own object for a pointer or an array of registers


class MappedArray(NamedTuple):
    """A tensor map, as an instruction's NumPy implementation sees it."""

    name: str
    array: Array
    box: tuple[int, ...]
    swizzle: int
    tf32: bool


def swizzled(addresses: Array, swizzle: int) -> Array:
    """Return the chunks' swizzled addresses.

    The number of a 128-byte line is xor-ed into the offset in it.
    """
    moved: Array = addresses ^ (addresses >> 3 & max(0, swizzle - CHUNK_BYTES))
    return moved


class Machine(Protocol):
    """Some threads of one block, as they run one instruction together."""

    @property
    def threads(self) -> Array:
        """The threads' indices in the block, in order."""

    @property
    def warp_size(self) -> int: ...

    @property
    def block_index(self) -> int: ...

    @property
    def block_count(self) -> int: ...

    @property
    def rank(self) -> int:
        """The block's rank in its cluster."""

    def error(self, problem: str) -> Exception:
        """Return an error that names these threads and the kernel's line."""

    def by_value(self, *operands: Array) -> Iterator[tuple[Machine, list[int]]]:
        """Yield each group of threads that agree on these integer operands, with its values."""

    def by_group(self, size: int, *operands: Array) -> Iterator[tuple[Machine, list[int]]]:
        """Yield each thread, warp or warpgroup with these integer operands, on which it must agree."""

    # Ordinary accesses. Data has one contiguous row for each thread.

    def load_global(
        self, pointer: Handle, index: Array, mask: Array, byte_count: int, *, atomic: bool = False
    ) -> Array: ...

    def store_global(self, pointer: Handle, index: Array, data: Array, *, atomic: bool = False) -> None: ...

    def prefetch_global(self, pointer: Handle, index: Array, mask: Array) -> None: ...

    def load_shared(self, rank: int, addresses: Array, byte_count: int) -> Array: ...

    def store_shared(self, addresses: Array, data: Array) -> None: ...

    # Flags between blocks, for one thread.

    def let_others_run(self) -> None:
        """Pause until every other cluster has ended or has paused too."""

    def load_flag(self, pointer: Handle, index: Array) -> Array: ...

    def store_flag(self, pointer: Handle, index: Array, value: Array) -> None: ...

    def fence_global(self) -> None: ...

    # Threads' own asynchronous copies, of one chunk each.

    def load_chunk(self, pointer: Handle, index: Array, byte_counts: Array, size: int = CHUNK_BYTES) -> Array:
        """Of a chunk's `size` bytes, only the first `byte_counts` are read. The rest are zeros."""

    def store_shared_async(self, addresses: Array, data: Array) -> None:
        """The bytes are in flight until the thread's `wait_for_async_stores`."""

    def commit_async_stores(self) -> None: ...

    def wait_for_async_stores(self, pending: int) -> None: ...

    # Synchronisation. A wait takes effect when the instruction's NumPy implementation returns.

    def sync_warp(self) -> None: ...

    def sync_threads(self, barrier: int, threads: int | None) -> None:
        """Wait for that many threads, or with None, for all of the block's threads that are still running."""

    def arrive_threads(self, barrier: int, threads: int) -> None:
        """Count towards a `sync_threads`, and go on."""

    def cluster_arrive(self, *, release: bool) -> None: ...

    def cluster_wait(self) -> None: ...

    def barrier_init(self, addresses: Array, arrivals: Array) -> None: ...

    def fence_barrier_init(self) -> None: ...

    def barrier_arrive(self, rank: int, address: int, byte_count: int = 0) -> None: ...

    def barrier_wait(self, address: int, parity: int) -> None: ...

    def fence_async_proxy(self) -> None: ...

    def set_registers(self, count: int, *, grow: bool) -> None: ...

    def wait_for_previous_kernel(self) -> None: ...

    # TMA, for one thread. `chunks` are addresses in shared memory, laid out by `swizzle`.

    def copy_in(self, ranks: Sequence[int], chunks: Array, swizzle: int, data: Array, barrier: int) -> None:
        """The chunks are in flight until the barrier's phase ends."""

    def copy_out(self, chunks: Array, swizzle: int) -> Array:
        """Return the chunks' bytes. They are in flight until `wait_for_copies`."""

    def note_box(self, tensor: MappedArray, part: Array, *, writes: bool) -> None:
        """Note that a copy has read or written `part`, which is a view of the tensor's array."""

    def commit_copies(self) -> None: ...

    def wait_for_copies(self, pending: int) -> None: ...

    # The tensor cores. `mma_operand`, `mma_fragment` and `mma_accumulator` are for one warpgroup.

    def mma_update(self, acc: Handle, update: Callable[[Array], Array], flops: int) -> None:
        """Replace the registers, at once. `update` takes and gives an array of [register, thread]."""

    def mma_operand(self, chunks: Array, swizzle: int) -> Array:
        """Return the chunks' bytes. They are in flight until `wait_for_mmas`."""

    def mma_fragment(self, fragment: Handle) -> Array:
        """Return the registers as [register, thread]. They are in flight until `wait_for_mmas`."""

    def pin_fragment(self, fragment: Handle) -> None:
        """The next `fence_mmas` covers the writes to these registers."""

    def mma_accumulator(self, acc: Handle, as_matrix: Callable[[Array], Array], flops: int) -> Array:
        """Return the matrix to update in place. `as_matrix` makes it from an array of [register, thread]."""

    def fence_mmas(self) -> None: ...

    def commit_mmas(self) -> None: ...

    def wait_for_mmas(self, pending: int) -> None: ...

    def collect_accumulator(self, acc: Handle, as_registers: Callable[[Array], Array]) -> None:
        """Give each warpgroup's finished matrix back to its registers."""
