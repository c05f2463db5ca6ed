"""TMA, the Tensor Memory Accelerator, copies boxes of an array to and from swizzled shared memory.

Coordinates are in the array's own order, as NumPy would index it. PTX takes them reversed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.lang.instructions.ptx import call_of, no_effect, ptx
from gemmsmith.lang.machine import CHUNK_BYTES, HOPPER, Machine, MappedArray, swizzled
from gemmsmith.lang.memory import Shared, TensorMap
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import BOOL, F32, I32, U16, U64, Array, rounded_to_tf32
from gemmsmith.lang.values import Index, Value, compute, execute, lift


def _box(corner: Sequence[Index]) -> tuple[str, dict[str, str], list[Value]]:
    """Return the PTX that names a box, the kinds of its operands, and its coordinates."""
    names = [f"at_{axis}" for axis in range(len(corner))]
    text = "[$map, {" + ", ".join(f"${name}" for name in reversed(names)) + "}]"
    return text, {"map": "tensor_map", **dict.fromkeys(names, "int")}, [lift(x, I32) for x in corner]


@lru_cache(maxsize=1024)
def _chunks(address: int, box: tuple[int, ...], itemsize: int, swizzle: int) -> Array:
    """Return the address in shared memory of each chunk of a box. Rows are padded to the swizzle's width."""
    row_bytes = box[-1] * itemsize
    rows = np.arange(np.prod(box[:-1], dtype=int)).reshape(*box[:-1], 1)
    return swizzled(address + rows * max(row_bytes, swizzle) + np.arange(0, row_bytes, CHUNK_BYTES), swizzle)


def _place(thread: Machine, tensor: MappedArray, address: int) -> Array:
    if address % 128:
        raise thread.error(
            f"a box must start at a multiple of 128 bytes in shared memory, not at {address:,}"
        )
    return _chunks(address, tensor.box, tensor.array.itemsize, tensor.swizzle)


def _overlap(
    thread: Machine, tensor: MappedArray, corner: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the part of a box that is inside its array, as slices of the array and as slices of the box."""
    if len(corner) != len(tensor.box):
        raise thread.error(f"`{tensor.name}` has {len(tensor.box)} axes, but this gives {len(corner)}")
    if corner[-1] * tensor.array.itemsize % CHUNK_BYTES:
        raise thread.error(
            f"a box must start at a multiple of 16 bytes in its row, not at element {corner[-1]:,} "
            f"of `{tensor.name}`"
        )
    in_array, in_box = [], []
    for start, side, size in zip(corner, tensor.box, tensor.array.shape, strict=True):
        first = max(start, 0)
        count = max(0, min(start + side, size) - first)
        in_array.append(slice(first, first + count))
        in_box.append(slice(first - start, first - start + count))
    return tuple(in_array), tuple(in_box)


def _copy_in(
    thread: Machine, ranks: Sequence[int], tensor: MappedArray, to: int, done: int, *corner: int
) -> None:
    in_array, in_box = _overlap(thread, tensor, corner)
    box = np.zeros(tensor.box, tensor.array.dtype)
    box[in_box] = tensor.array[in_array]
    if tensor.tf32:
        box = rounded_to_tf32(box.view(F32))
    thread.copy_in(ranks, _place(thread, tensor, to).ravel(), tensor.swizzle, box, done)
    thread.note_box(tensor, tensor.array[in_array], writes=False)


def _copy_out(thread: Machine, tensor: MappedArray, source: int, corner: Sequence[int]) -> None:
    if tensor.tf32:
        raise thread.error(f"`{tensor.name}` rounds to tf32, which is for loads. Store through a plain map.")
    if min(corner) < 0:
        raise thread.error(f"a stored box can't start at a negative coordinate, as {tuple(corner)} does")
    in_array, (*rows, columns) = _overlap(thread, tensor, corner)
    target = tensor.array[in_array]
    count, ragged_bytes = divmod(columns.stop * target.itemsize, CHUNK_BYTES)
    if ragged_bytes and target.size:
        raise thread.error(
            f"this overwrites {CHUNK_BYTES - ragged_bytes} bytes past each row of `{tensor.name}`: TMA "
            f"clips only to 16 bytes, and a row has {tensor.array.shape[-1] * target.itemsize:,}. "
            "Store such rows with threads."
        )
    chunks = _place(thread, tensor, source)[(*rows, slice(count))].ravel()
    target[...] = thread.copy_out(chunks, tensor.swizzle).view(target.dtype).reshape(target.shape)
    thread.note_box(tensor, target, writes=True)


def prefetch_tensor_map(source: TensorMap) -> None:
    """Start to fetch the tensor map, so that the first copy through it waits less."""
    execute(ptx("prefetch_tensor_map", "prefetch.tensormap [$map];", no_effect, map="tensor_map"), source)


def tma_prefetch(source: TensorMap, corner: Sequence[Index]) -> None:
    """Start to bring a box into the L2 cache. Nothing waits for it."""

    def meaning(machine: Machine, tensor: MappedArray, *at: Array) -> None:
        for thread, start in machine.by_group(1, *at):
            _overlap(thread, tensor, start)

    box, kinds, coordinates = _box(corner)
    text = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global {box};"
    execute(ptx("tma_prefetch", text, meaning, **kinds), source, *coordinates)


def cache_policy(evict_first: Value | bool) -> Value:
    """Return a load's L2 policy. `evict_first` suits data that is read only once."""
    # Bit 60 alone changes nothing. PTX's evict_normal would slow the loads of lines that blocks share.
    definition = """\
DEVICE unsigned long long cache_policy(bool evict_first) {
  unsigned long long first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return evict_first ? first : 1ull << 60;
}"""

    def meaning(first: Array) -> Array:
        return first.astype(U64)

    call = call_of("cache_policy", 1)
    instruction = Instruction("cache_policy", call, meaning, pure=True, definition=definition, needs=HOPPER)
    return compute(instruction, U64, lift(evict_first, BOOL))


def tma_load(
    to: Shared, source: TensorMap, corner: Sequence[Index], done: Shared, *, policy: Value | None = None
) -> None:
    """Start to copy a box, with zeros past the array's edge. All its bytes count on the barrier `done`."""
    _load("tma_load", to, source, corner, done, None, policy)


def tma_multicast(
    to: Shared,
    source: TensorMap,
    corner: Sequence[Index],
    done: Shared,
    ranks: Index,
    *,
    policy: Value | None = None,
) -> None:
    """Do a `tma_load` into every block of the cluster whose bit is set in `ranks`, at the same addresses."""
    _load("tma_multicast", to, source, corner, done, lift(ranks).to(U16), policy)


def _load(
    name: str,
    to: Shared,
    source: TensorMap,
    corner: Sequence[Index],
    done: Shared,
    ranks: Value | None,
    policy: Value | None,
) -> None:
    given = {"ranks": (".multicast::cluster", "u16", ranks), "policy": (".L2::cache_hint", "u64", policy)}
    options = {key: (suffix, kind, x) for key, (suffix, kind, x) in given.items() if x is not None}
    multicasts, count = "ranks" in options, len(options)

    def meaning(machine: Machine, address: Array, barrier: Array, *others: Any) -> None:
        masks = others[0] if multicasts else np.array(1 << machine.rank)
        tensor, *at = others[count:]
        for thread, (mask, *operands) in machine.by_group(1, masks, address, barrier, *at):
            _copy_in(thread, [rank for rank in range(16) if mask >> rank & 1], tensor, *operands)

    box, kinds, coordinates = _box(corner)
    # On sm_120, a load into `shared::cluster` compiles to a call into the driver, which reserves gigabytes of
    # stack. `shared::cta` needs PTX 8.6, which came with CUDA 12.8.
    space = "shared::cluster" if multicasts else "shared::cta"
    text = f"cp.async.bulk.tensor.{len(corner)}d.{space}.global.mbarrier::complete_tx::bytes"
    text += "".join(suffix for suffix, _, _ in options.values())
    text += f" [$to], {box}, [$done]" + "".join(f", ${key}" for key in options) + ";"
    kinds = {
        "to": "shared",
        "done": "shared",
        **{key: kind for key, (_, kind, _) in options.items()},
        **kinds,
    }
    values = (x for _, _, x in options.values())
    execute(ptx(name, text, meaning, **kinds), to.pointer, done.pointer, *values, source, *coordinates)


def tma_store(to: TensorMap, corner: Sequence[Index], source: Shared) -> None:
    """Start to copy a box from shared to global memory.

    The box is clipped at the array's edge, but within a row only to a multiple of 16 bytes.
    """

    def meaning(machine: Machine, addresses: Array, tensor: MappedArray, *at: Array) -> None:
        for thread, (address, *start) in machine.by_group(1, addresses, *at):
            _copy_out(thread, tensor, address, start)

    box, kinds, coordinates = _box(corner)
    text = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group {box}, [$source];"
    execute(ptx("tma_store", text, meaning, source="shared", **kinds), source.pointer, to, *coordinates)


def tma_commit() -> None:
    """Make one group of this thread's stores since the last commit."""
    execute(ptx("tma_commit", "cp.async.bulk.commit_group;", lambda machine: machine.commit_copies()))


def tma_wait_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` groups have finished reading shared memory."""
    text = f"cp.async.bulk.wait_group.read {pending};"
    execute(ptx(f"tma_wait_read_{pending}", text, lambda machine: machine.wait_for_copies(pending)))


def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to TMA and to wgmma."""
    text = "fence.proxy.async.shared::cta;"
    execute(ptx("fence_async_proxy", text, lambda machine: machine.fence_async_proxy()))
