"""The copy engine (TMA): boxes of an array, to and from swizzled shared memory.

Coordinates are in the array's own order, as NumPy would index it. PTX takes them reversed.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.lang.instructions.ptx import ptx, unspecified
from gemmsmith.lang.memory import Shared, TensorMap
from gemmsmith.lang.types import I32, U16
from gemmsmith.lang.values import Index, Value, execute, lift

_EVICT_FIRST = "0x12F0000000000000"  # the cache policy that `createpolicy` gives for evict_first


def _box(corner: Sequence[Index]) -> tuple[str, dict[str, str], list[Value]]:
    """The PTX that names a box, the kinds of its operands, and its coordinates."""
    names = [f"at_{axis}" for axis in range(len(corner))]
    text = "[$map, {" + ", ".join(f"${name}" for name in reversed(names)) + "}]"
    return text, {"map": "tensor_map", **dict.fromkeys(names, "int")}, [lift(x, I32) for x in corner]


def prefetch_tensor_map(source: TensorMap) -> None:
    execute(ptx("prefetch_tensor_map", "prefetch.tensormap [$map];", unspecified, map="tensor_map"), source)


def tma_prefetch(source: TensorMap, corner: Sequence[Index]) -> None:
    """Start to bring a box into L2. This changes no value that any thread will see."""
    box, kinds, coordinates = _box(corner)
    text = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global {box};"
    execute(ptx("tma_prefetch", text, unspecified, **kinds), source, *coordinates)


def tma_load(
    to: Shared, source: TensorMap, corner: Sequence[Index], done: Shared, *, read_once: bool = False
) -> None:
    """Start to copy a box, with zeros past the array's edge. All its bytes count on the barrier `done`.

    `read_once` tells L2 to drop these bytes before others.
    """
    box, kinds, coordinates = _box(corner)
    name, text = "tma_load", f"{_load(len(corner))} [$to], {box}, [$done];"
    if read_once:
        name, text = (
            "tma_load_once",
            f"{_load(len(corner))}.L2::cache_hint [$to], {box}, [$done], {_EVICT_FIRST};",
        )
    instruction = ptx(name, text, unspecified, to="shared", done="shared", **kinds)
    execute(instruction, to.operand, done.operand, source, *coordinates)


def tma_multicast(to: Shared, source: TensorMap, corner: Sequence[Index], done: Shared, ranks: Index) -> None:
    """`tma_load` into every block of the cluster whose bit is set in `ranks`, at the same addresses."""
    box, kinds, coordinates = _box(corner)
    text = f"{_load(len(corner))}.multicast::cluster [$to], {box}, [$done], $ranks;"
    instruction = ptx("tma_multicast", text, unspecified, to="shared", done="shared", ranks="u16", **kinds)
    execute(instruction, to.operand, done.operand, lift(ranks).to(U16), source, *coordinates)


def _load(axes: int) -> str:
    return f"cp.async.bulk.tensor.{axes}d.shared::cluster.global.mbarrier::complete_tx::bytes"


def tma_store(to: TensorMap, corner: Sequence[Index], source: Shared) -> None:
    """Start to copy a box out. It is clipped at the array's edge, but in a row only to 16 bytes."""
    box, kinds, coordinates = _box(corner)
    text = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group {box}, [$source];"
    execute(ptx("tma_store", text, unspecified, source="shared", **kinds), source.operand, to, *coordinates)


def tma_commit() -> None:
    """Make one group of this thread's stores since the last commit."""
    execute(ptx("tma_commit", "cp.async.bulk.commit_group;", unspecified))


def tma_wait_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` groups have finished reading shared memory."""
    execute(ptx(f"tma_wait_read_{pending}", f"cp.async.bulk.wait_group.read {pending};", unspecified))


def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to the copy engine and to wgmma."""
    execute(ptx("fence_async_proxy", "fence.proxy.async.shared::cta;", unspecified))
