"""Block-sparse products on the tensor cores. The sparse matrix is `problem.a`."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.store import store_mode_for
from gemmsmith.kernels.schedulers.block_sparse import Bands, block_of
from gemmsmith.kernels.sm80 import sparse as sparse_mma
from gemmsmith.kernels.sm80.accumulators import Tile
from gemmsmith.kernels.sm80.mma import Mma
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import SchedulerSpec
from gemmsmith.kernels.sm90.schedulers import block_sparse
from gemmsmith.kernels.sm90.schedulers.block_sparse import MOST_TILES, BlockSparse
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import MMA_M, ROW_BYTES, Types
from gemmsmith.lang import BF16, F16, F32
from gemmsmith.planner.candidates import MOST_STAGES
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import mma
from gemmsmith.planner.launches import Launches

KERNELS: tuple[str, ...] = ("persistent", "mma")

_WIDTHS = 256, 128, 64  # of a strip of the dense operand, on Hopper
_MMA_TILES = Tile(16, 128, 16, 32), Tile(32, 128, 32, 32), Tile(64, 128, 32, 64), Tile(128, 128, 64, 64)
_ENOUGH_STAGES = 4


def refusal(problem: Problem, device: Device) -> str | None:
    if reason := mma.architecture_refusal(device):
        return reason
    if problem.a.dtype not in (F16, BF16) or problem.b.dtype != problem.a.dtype:
        return "multiplies sparse blocks only of float16 or bfloat16"
    if problem.operator is not PLUS_TIMES or any(problem.scales) or problem.sum_dtype not in (F16, F32):
        return "takes sparse blocks only in an ordinary product with float32 sums"
    if not (problem.a.storage and fits_tma(problem.a.storage.arrays[0])):
        return "needs sparse blocks that start at a multiple of 16 bytes"
    return "takes no tile epilogue with sparse blocks" if problem.result.tile else None


def _takes_wgmma(problem: Problem, device: Device) -> bool:
    can_store = all(x.dtype in (F16, BF16, F32) or x.dtype.itemsize == 1 for x in problem.result.outs)
    return device.architecture == "sm_90" and can_store


def _swaps(problem: Problem) -> bool:
    """Return whether the dense operand is wgmma's A, which must have 64 rows."""
    return block_of(problem.a)[0] < MMA_M or problem.result.out.is_column_major


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    if pins.kernel not in (None, *KERNELS) or (pins.split or 1) > 1:
        raise ValueError("params: sparse blocks take the persistent, mma or portable kernel, and no split")
    dense = launches.readable(problem.b.transposed(), "the dense operand")
    problem = replace(problem, bs=(dense.transposed(),))
    is_hopper = pins.kernel == "persistent" if pins.kernel else _takes_wgmma(problem, device)
    choice = (_by_wgmma if is_hopper else _by_mma)(problem, device, pins)
    # A wgmma block takes only so many tiles, so whether few of them are enough depends on M.
    if is_hopper and problem.max_sms and (problem.batch_invariant or choice.launch.blocks > problem.max_sms):
        choice = _by_mma(problem, device, pins)
    for name, value in pins.pinned().items():
        if name not in ("group", "pack", "split") and (chosen := getattr(choice.params, name)) != value:
            raise ValueError(f"params: this sparse product can't have {name}={value}. Use {name}={chosen}.")
    launches.add(choice.launch, "the product of the blocks that are present, and its epilogue")
    return choice


def _bands(problem: Problem, width: int, room: float, group: int | None) -> Bands:
    """Return bands with a cluster for each tile. Each reads about `room` bytes of the dense operand."""
    lines, strips = ceil_div(problem.m, block_of(problem.a)[0]), ceil_div(problem.n, width)
    total = strips * problem.b.batches
    count = ceil_div(total, max(1, int(room) // (2 * problem.k * width)))
    group = min(group or ceil_div(total, count), total)
    return Bands(lines, strips, problem.b.batches, group, lines * group)


def _by_mma(problem: Problem, device: Device, pins: Params) -> Choice:
    height, block_cols = block_of(problem.a)
    tile = next(x for x in _MMA_TILES if x.block_m == height)
    stages = min(max(pins.stages or _ENOUGH_STAGES, 2), 6)
    kernel = Mma(tile, F32, min(block_cols, 32), 16, stages, 2, 0.0)
    bands = _bands(problem, tile.block_n, device.l2_bytes / 4, pins.group)
    params = Params(kernel="mma", block_m=height, block_n=tile.block_n, stages=stages, group=bands.group)
    reason = "Each block of threads takes one line of sparse blocks, the longest first."
    return Choice(params, sparse_mma.launch(kernel, problem, bands), reason, problem)


def _by_wgmma(problem: Problem, device: Device, pins: Params) -> Choice:
    if not _takes_wgmma(problem, device):
        raise ValueError(f"params: the persistent kernel can't take this sparse product on {device.name}")
    scheduler = BlockSparse(block_of(problem.a)[1], _swaps(problem))
    result = problem.result.transposed() if scheduler.swapped else problem.result
    epilogue = Staged(Output.of(result, reads=8, writes=8), store_mode_for(result.outs))
    kernel = fitted(
        _tiling(problem, device, pins, scheduler.swapped), scheduler, epilogue, device, pins.stages
    )
    t, blocks = kernel.tiling, kernel.blocks_per_multiprocessor
    sparse, dense = scheduler.sparse_and_dense(t)
    # Each band has a start and a tail, so they are wide. But a dense operand that runs along K is read in
    # scraps of many rows, and blocks that share an SM then do better with less of it at a time.
    share = 0.3 if blocks > 1 and problem.b.is_column_major else 0.6
    bands = _bands(problem, dense.size * kernel.cluster, device.l2_bytes * share, pins.group)
    at_once = device.clusters[kernel.cluster - 1] * (1 if problem.max_sms else blocks)
    bands = bands._replace(
        clusters=min(bands.clusters, at_once * ceil_div(bands.clusters, at_once * MOST_TILES))
    )
    params = Params(
        kernel="persistent", block_m=sparse.size, block_n=dense.size, stages=t.stages,
        cluster_m=1, cluster_n=kernel.cluster, group=bands.group,
    )  # fmt: skip
    reason = "The lines of sparse blocks are shared out evenly, the longest first."
    return Choice(params, block_sparse.launch(kernel, problem, bands), reason, problem)


def _tiling(problem: Problem, device: Device, pins: Params, swap: bool) -> Tiling:
    height, block_cols = block_of(problem.a)
    lines = ceil_div(problem.m, height) * problem.b.batches
    width, cluster = pins.block_n, pins.cluster_n
    if width is None or width not in _WIDTHS:  # take the widest that is filled and leaves few SMs idle
        useful = (x for x in _WIDTHS if problem.n > x // 2)
        enough = (x for x in useful if lines * ceil_div(problem.n, x) > device.multiprocessors // 2)
        width = next(enough, _WIDTHS[-1])
    if (
        cluster not in (1, 2, 4)
        or not cluster
        or 8 * cluster > min(height, block_cols, 8 * device.multiprocessors)
    ):
        pairs = height == 128 and ceil_div(problem.n, width) % 2 == 0 and device.clusters[1]
        cluster = 2 if pairs else 1
    sides = (not problem.a.is_transposed, height, 1), (fits_tma(problem.b.transposed()), width, cluster)
    (a_k_major, block_m, cluster_m), (b_k_major, block_n, cluster_n) = sides[:: -1 if swap else 1]
    return Tiling(
        Types(problem.a.dtype, problem.a.dtype), a_k_major, b_k_major, block_m, block_n, cluster_m, cluster_n,
        stages=0, k_bytes=min(2 * block_cols, ROW_BYTES), narrow_boxes=True,
    )  # fmt: skip


def fitted(
    tiling: Tiling, scheduler: SchedulerSpec, epilogue: Staged, device: Device, stages: int | None
) -> KernelSpec:
    """Shared memory goes to enough stages, then to the epilogue, and then to more stages."""
    kernel = KernelSpec(tiling, scheduler, epilogue).with_stages(
        min(max(stages or _ENOUGH_STAGES, 2), MOST_STAGES)
    )
    room = device.shared_bytes_per_multiprocessor // 2 - RESERVED_SHARED_BYTES
    if kernel.warps.two_blocks_fit and kernel.shared_bytes <= room and not epilogue.output.inputs:
        kernel = replace(kernel, blocks_per_multiprocessor=2)
    else:
        room = device.shared_bytes
    while kernel.shared_bytes > room:
        kernel = kernel.with_stages(kernel.tiling.stages - 1)
    for load_stages, slots in (1, 1), (2, 1), (2, min(2, len(epilogue.subtiles(tiling).in_order))):
        larger = replace(kernel, epilogue=replace(epilogue, load_stages=load_stages, slots=slots))
        kernel = larger if larger.shared_bytes <= room else kernel
    deeper = map(kernel.with_stages, range(stages or MOST_STAGES, kernel.tiling.stages, -1))
    return next((x for x in deeper if x.shared_bytes <= room and not stages), kernel)
