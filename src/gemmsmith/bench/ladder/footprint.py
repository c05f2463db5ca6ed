"""Find a kernel's registers and shared memory, and from those, how many of its blocks fit on an SM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gemmsmith import backends
from gemmsmith.backends import Resources
from gemmsmith.bench.ladder.entry import Entry
from gemmsmith.bench.step_rows import Footprint
from gemmsmith.kernels import round_up

SCHEDULERS = 4  # warp schedulers in an SM, each with its own warps and registers


class Limits(NamedTuple):
    """These are the limits of one SM. On gfx1100 they are those of a pair of compute units."""

    warps: int
    blocks: int
    shared_kib: int
    reserved_bytes: int = 1024  # the shared memory that is reserved for each block
    shared_grain: int = 128
    registers: int = 512  # for each lane of a scheduler
    register_grain: int = 8


LIMITS = {
    "sm_75": Limits(32, 16, 64, reserved_bytes=0, shared_grain=256),
    "sm_80": Limits(64, 32, 164),
    "sm_86": Limits(48, 16, 100),
    "sm_89": Limits(48, 24, 100),
    "sm_90": Limits(64, 32, 228),
    "sm_100": Limits(64, 32, 228),
    "gfx942": Limits(32, 16, 64, reserved_bytes=0, shared_grain=512),
    "gfx1100": Limits(64, 32, 128, reserved_bytes=0, shared_grain=512, registers=1536, register_grain=24),
}


def footprint_of(resources: Resources, warps_in_block: int, architecture: str) -> Footprint:
    if (limits := LIMITS.get(architecture)) is None:
        return Footprint(*resources, blocks=None, warps=None)
    registers = round_up(max(1, resources.registers), limits.register_grain)
    warps = min(limits.warps, SCHEDULERS * (limits.registers // registers))
    shared = round_up(max(1, resources.shared_bytes + limits.reserved_bytes), limits.shared_grain)
    blocks = min(limits.blocks, warps // warps_in_block, limits.shared_kib * 1024 // shared)
    return Footprint(*resources, blocks=blocks, warps=blocks * warps_in_block)


def add_footprints(entries: Sequence[Entry], progress: Callable[[str], None]) -> None:
    """Compile the steps in parallel, and record their resources. This needs no GPU."""

    def add(entry: Entry) -> str | None:
        architecture, warps = entry.device.architecture, entry.program.threads // entry.device.warp_size
        try:
            resources = backends.resources_of(entry.program, architecture)
        except (ImportError, OSError, RuntimeError) as error:  # no compiler, or it refuses the kernel
            return f"Registers and occupancy are left out: {str(error).strip()}".partition("\n")[0]
        entry.result.footprint = footprint_of(resources, warps, architecture)
        return (
            None if architecture in LIMITS else f"Occupancy is left out: {architecture} has no known limits."
        )

    with ThreadPoolExecutor() as pool:
        for reason in dict.fromkeys(filter(None, pool.map(add, entries))):
            progress(reason)
