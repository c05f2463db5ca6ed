"""The kernels that the planner chooses from, and the rules that any params must meet."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.components.params import Params
from gemmsmith.components.problem import SCALE_BLOCK, Problem
from gemmsmith.kernels import split_k
from gemmsmith.kernels.batches import fits_copy_engine
from gemmsmith.kernels.output import Output
from gemmsmith.kernels.persistent import Persistent
from gemmsmith.kernels.pipeline import Tiling
from gemmsmith.kernels.ring import BARRIER_BYTES
from gemmsmith.kernels.split_k import SplitK
from gemmsmith.kernels.staging import PATCH_BYTES, copy_engine_can_store
from gemmsmith.kernels.wgmma_types import Types
from gemmsmith.lang import I32
from gemmsmith.planning.menu import Design, menu_for

MOST_STAGES = 16
_LEAST_SPARE_REGISTERS = 24  # beside a main loop's numbers


class Form(NamedTuple):
    """All that a compiled kernel knows about a problem."""

    types: Types
    a_k_major: bool
    b_k_major: bool
    staged_output: Output
    stores_by_copy_engine: bool
    summed_output: Output
    out_runs_down: bool

    @classmethod
    def of(cls, problem: Problem) -> Form:
        result, down = problem.result, problem.result.out.runs_down
        return cls(
            Types.of(problem),
            fits_copy_engine(problem.a),
            fits_copy_engine(problem.b.transposed()),
            Output.of(result, reads=2, writes=8),
            copy_engine_can_store(result.out),
            Output.of(result.transposed() if down else result, reads=split_k.RUN, writes=split_k.RUN),
            down,
        )


class Candidate(NamedTuple):
    params: Params  # with everything but `group`
    kernel: Persistent | SplitK


@lru_cache(maxsize=256)
def candidates(form: Form, swapped: Form, device: Device, pins: Params) -> list[Candidate]:
    """The menu with the pins applied, less what is then invalid. If that is all of it, the reason."""
    kernel = pins.kernel or ("split_k" if (pins.split or 1) > 1 else None)
    changes = {name: value for name, value in pins.pinned().items() if name in Design._fields}
    menu = [x for x in menu_for(form.types) if kernel in (None, x.kernel)]
    designs = dict.fromkeys(x._replace(**changes) for x in menu)  # type: ignore[arg-type]
    if changes:  # a pinned tile may rule out every cluster on the menu
        plain = {name: 1 for name in ("cluster_m", "cluster_n", "split") if name not in changes}
        designs |= dict.fromkeys(x._replace(**plain) for x in designs)  # type: ignore[arg-type]
    found, reasons = [], []
    for design in designs:
        swaps = [form.out_runs_down] if design.kernel == "persistent" else [False, True]
        for swap in swaps if pins.swap is None else [pins.swap]:
            try:
                found.append(build(design, swap, pins.stages, swapped if swap else form, device))
            except ValueError as reason:
                reasons.append((design.cluster, design.block_m * design.block_n, str(reason)))
    if not found:
        raise ValueError(f"params: {min(reasons)[-1]}")
    return list(dict.fromkeys(found))


def _check(design: Design, form: Form, device: Device) -> None:
    step = 16 if design.kernel == "persistent" else 8
    if design.block_m not in (64, 128, 192, 256):
        raise ValueError(f"block_m must be 64, 128, 192 or 256, not {design.block_m}")
    if design.block_n % step or design.block_n > 256:
        raise ValueError(f"block_n must be a multiple of {step} up to 256, not {design.block_n}")
    if design.block_m > 128 and design.block_n > 192:
        raise ValueError(
            f"a {design.block_m} x {design.block_n} tile needs more registers than a thread can have. "
            "Use block_n=192 or less."
        )
    if design.kernel == "persistent" and design.split > 1:
        raise ValueError("the persistent kernel doesn't split K. Use kernel='split_k'.")
    if design.cluster_m not in (1, 2, 4) or design.cluster_n not in (1, 2, 4):
        raise ValueError("cluster_m and cluster_n must be 1, 2 or 4")
    largest = max(size for size, count in enumerate(device.clusters, start=1) if count)
    if design.cluster > largest:
        raise ValueError(
            f"cluster_m * cluster_n * split is {design.cluster}; a cluster here has up to {largest} blocks"
        )
    if form.b_k_major and design.block_n % (8 * design.cluster_m):
        raise ValueError(
            f"with cluster_m={design.cluster_m}, block_n must be a multiple of {8 * design.cluster_m}, "
            "since each block fetches a share of B's tile"
        )


def _check_types(tiling: Tiling) -> None:
    types, block_n = tiling.types, tiling.block_n
    if types.sums == I32 and block_n > 24 and block_n % 16:
        raise ValueError(f"for integers, block_n must be 8, 24 or a multiple of 16, not {block_n}")
    if types.scale_rows[1] == SCALE_BLOCK and SCALE_BLOCK % block_n:
        raise ValueError(
            f"block_n must divide the {SCALE_BLOCK} columns that share a scale, and is {block_n}"
        )
    if types.planes > 1 and tiling.slabs > 1:
        raise ValueError(f"with precision='split', block_m must be 64, 128 or 192, not {tiling.block_m}")
    if types.promotes and not tiling.warps(_LEAST_SPARE_REGISTERS).fit:
        raise ValueError(
            f"for this product, a {tiling.block_m} x {block_n} tile needs more registers than a thread can "
            "have. Use a smaller block_n."
        )


def build(design: Design, swap: bool, stages: int | None, form: Form, device: Device) -> Candidate:
    _check(design, form, device)
    shape = design.block_m, design.block_n, design.cluster_m, design.cluster_n
    tiling = Tiling(form.types, form.a_k_major, form.b_k_major, *shape, stages=0)
    _check_types(tiling)
    fewest = max(2, form.types.planes)
    kernel: Persistent | SplitK
    if design.kernel == "persistent":
        kernel = Persistent(tiling, form.staged_output, form.stores_by_copy_engine, slots=1)
    else:
        kernel = SplitK(tiling, form.summed_output, form.out_runs_down, design.split)

    def with_stages(count: int) -> Persistent | SplitK:
        return replace(kernel, tiling=replace(tiling, stages=count))

    def size(count: int) -> int:
        return with_stages(count).data_bytes + count * BARRIER_BYTES

    half = device.shared_bytes_per_multiprocessor // 2 - RESERVED_SHARED_BYTES

    def most_stages(room: int) -> int:
        return max((count for count in range(fewest, MOST_STAGES + 1) if size(count) <= room), default=fewest)

    stages = stages or most_stages(half if design.blocks == 2 else device.shared_bytes)
    if not fewest <= stages <= MOST_STAGES:
        raise ValueError(f"stages must be from {fewest} to {MOST_STAGES}, not {stages}")
    if size(stages) > device.shared_bytes:
        raise ValueError(
            f"{stages} stages of a {design.block_m} x {design.block_n} tile need {size(stages):,} bytes of "
            f"shared memory; this GPU has {device.shared_bytes:,}. "
            f"Use stages={most_stages(device.shared_bytes)}."
        )
    blocks = 2 if size(stages) <= half and kernel.warps.two_blocks_fit else 1
    spare = (half if blocks == 2 else device.shared_bytes) - size(stages)
    kernel = replace(with_stages(stages), blocks_per_multiprocessor=blocks)
    if isinstance(kernel, Persistent):
        more = spare // (4 * tiling.consumers * PATCH_BYTES)
        kernel = replace(kernel, slots=min(1 + more, len(kernel.patches.corners)))
    settings = {name: value for name, value in design._asdict().items() if name != "blocks"}
    return Candidate(Params(**settings, swap=swap, stages=stages), kernel)
