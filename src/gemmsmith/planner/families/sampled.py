"""Only some blocks of a product of dense matrices (SDDMM): the gradient of a sparse matrix's blocks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.store import store_mode_for
from gemmsmith.kernels.grids import sampled as sampled_grid
from gemmsmith.kernels.sm80.mma import Mma
from gemmsmith.kernels.sm90.schedulers import sampled
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import MMA_M, Types
from gemmsmith.planner import tiled
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import grouped, mma, portable, sparse_tensor_cores
from gemmsmith.planner.launches import Fusion, Launches


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return Fusion(a=True, b=True)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    """Only the backward pass makes this product, and it gives no params and no epilogue."""
    assert problem.a.storage
    assert problem.b.storage
    (left, *pattern), (right,), out = problem.a.storage.arrays, problem.b.storage.arrays, problem.result.out
    a, b = (x.viewed((1, *x.shape), (0, *x.strides)) for x in (left, right))
    count, pitch = pattern[0].shape[0], out.strides[-2]
    blocks = out.viewed((count, out.rows // count, out.cols), (out.rows // count * pitch, pitch, 1))
    whole = problem.with_matrices(a, [b], problem.result.into(blocks))
    name = grouped.kernel_for(whole, device, pins)
    if name != "portable":
        a, b = launches.readable(a, "a"), launches.readable(b.transposed(), "b").transposed()
        whole = whole.with_matrices(a, [b])
    choice = (_by_wgmma if name == "persistent" else partial(_by_tiles, name))(whole, pattern, device)
    launches.add(choice.launch, "the blocks of the product that the pattern has")
    return choice


def _by_wgmma(problem: Problem, pattern: Sequence[Matrix], device: Device) -> Choice:
    result, (height, width) = problem.result, problem.result.out.shape[-2:]
    tiling = Tiling(
        Types.of(problem), fits_tma(problem.a), fits_tma(problem.b.transposed()), max(height, MMA_M), width,
        cluster_m=1, cluster_n=1, stages=0, narrow_boxes=True, a_box_width=min(height, MMA_M),
    )  # fmt: skip
    epilogue = Staged(Output.of(result, reads=8, writes=8), store_mode_for(result.outs))
    kernel = sparse_tensor_cores.fitted(tiling, sampled.Sampled(height), epilogue, device, None)
    at_once = device.multiprocessors * (1 if problem.max_sms else kernel.blocks_per_multiprocessor)
    params = Params(kernel="persistent", block_m=tiling.block_m, block_n=width, stages=kernel.tiling.stages)
    launch = sampled.launch(kernel, problem, pattern, at_once)
    return Choice(params, launch, "Each tile is one block of the pattern.", problem)


def _by_tiles(name: str, problem: Problem, pattern: Sequence[Matrix], device: Device) -> Choice:
    batch, pins = sampled_grid.as_batch(problem), Params(kernel=name, swap=False, split=1)
    prices = tiled.prices_of(name, _mma_menu if name == "mma" else portable.menu, batch, device, pins)
    _, params, kernel, _ = prices.table[batch.m]
    return Choice(
        params, sampled_grid.launch(kernel, problem, pattern), partial(prices.reason, batch.m), batch
    )


def _mma_menu(problem: Problem, device: Device, pins: Params) -> list[Mma]:
    """Every copy is masked, for which the largest warps have no registers to spare."""
    return [x for x in mma.menu(problem, device, pins) if x.tile.warp_m < 64]
