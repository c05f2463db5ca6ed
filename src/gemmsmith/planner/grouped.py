"""Choose a tile for Hopper's grouped kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.store import store_mode_for
from gemmsmith.kernels.operands.gather import Gather
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.grouped import Grouped, GroupEpilogue
from gemmsmith.kernels.sm90.schedulers.grouped_rows import GroupedRows, RowsEpilogue
from gemmsmith.kernels.sm90.tiles import Tiling, Transform
from gemmsmith.kernels.wgmma import MMA_M, Types
from gemmsmith.lang import DType
from gemmsmith.lang.types import Array
from gemmsmith.planner.candidates import MOST_STAGES, layers_for
from gemmsmith.planner.choice import reason_for
from gemmsmith.planner.costs import grouped
from gemmsmith.planner.products import REMEMBERED, Product, Table, grid_point

KERNELS = "persistent", "ping_pong"


class Shape(NamedTuple):
    """Without `swap`, the tokens are along M and the columns of all the stacks are along N."""

    block_m: int  # columns of the result
    block_n: int  # the most tokens
    cluster_m: int = 1  # blocks that share those tokens
    cluster_n: int = 1  # blocks that share those columns of an expert
    kernel: str = "persistent"
    blocks: int = 1  # that share an SM. Params pins that only through the stages.
    swap: bool = True


MENU = (
    *(Shape(128, 256, 2), Shape(128, 256), Shape(128, 192, 2), Shape(128, 160, 1, 2), Shape(128, 160)),
    *(Shape(128, 160, *cluster, "ping_pong") for cluster in ((1, 1), (1, 2), (2, 1))),
    *(Shape(128, 128, 2), Shape(128, 128), Shape(128, 64), Shape(64, 64)),
)
# For two stacks, these are the widest that leave registers for a scale for each token.
_SCALED_MENU = Shape(128, 96, 2), Shape(128, 96, 1, 2), Shape(128, 96)
_CODED_MENU = Shape(128, 32), Shape(64, 32)  # a tile of codes has only a few widths of MMA
# For one stack, these take the place of 128 tokens, which are slower and may spill.
_QUANTIZED_MENU = Shape(128, 96), Shape(128, 160, 2)
# For large groups of fp8
_ROWS_MENU = Shape(128, 256, swap=False), Shape(128, 256, 2, swap=False)
_LEAST_SPARE_REGISTERS = 24  # of such a kernel, beside its main loop's numbers
_ALLOWED = {
    "block_m": (64, 128),
    "block_n": (16, 32, 64, 96, 128, 144, 160, 192, 256),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2),
}
_ALLOWED_FOR_ROWS = _ALLOWED | {"block_m": (128,), "block_n": (128, 256)}
_MOST_SUMS = 192  # of a thread


class Prices:
    """A grouped product's fastest kernel for any number of tokens."""

    def __init__(
        self, product: Product, groups: int, offsets_dtype: DType, device: Device, pins: Params
    ) -> None:
        self.problem, self.groups, self.device = product.problem, groups, device
        self.candidates = _candidates(product.problem, offsets_dtype, device, pins)
        self.table = Table(self._best)

    def _times(self, ms: Array) -> Array:
        """Return each kernel's mean time over likely offsets. Those vary so much that near Ms share one."""
        grain = 2 ** np.maximum(0, np.floor(np.log2(ms)) - 2)
        points, places = np.unique(np.round(ms / grain) * grain, return_inverse=True)
        groups = grouped.Groups.of(np.array([grouped.likely_sizes(int(m), self.groups) for m in points]))
        counts = (grouped.count(x, self.problem, groups, self.device) for _, x in self.candidates)
        times = np.array([grouped.microseconds(x, self.device.rates.grouped)[..., 0] for x in counts])
        return times.mean(-1)[:, places]  # type: ignore[no-any-return]

    def _best(self, ms: Array) -> list[tuple[Params, KernelSpec]]:
        """The params have everything but `group`."""
        return [self.candidates[i] for i in self._times(ms).argmin(0)]

    def reason(self, m: int) -> str:
        times = self._times(np.array([grid_point(m)], float))[:, 0]
        return reason_for([(times[i], self.candidates[i][0]) for i in times.argsort(kind="stable")])

    @property
    def stand_in(self) -> KernelSpec:
        """No grouped kernel splits K, so they all give the same bits."""
        kernels = (x for _, x in self.candidates)
        return min(
            kernels, key=lambda x: (type(x.scheduler) is GroupedRows, x.cluster, abs(x.tiling.block_n - 128))
        )


prices_of = lru_cache(maxsize=REMEMBERED)(Prices)


def _menu_for(problem: Problem) -> tuple[Shape, ...]:
    stacks, codes = len(problem.bs), Codes.of(problem.b.transposed())
    if not (codes or problem.scales[0]):
        return MENU
    menu = MENU + (_CODED_MENU if codes else _SCALED_MENU)
    if stacks == 1 and codes and codes.quantized:
        menu = (*(x for x in menu if x.block_n != 128), *_QUANTIZED_MENU)
    if codes and codes.is_transposed:  # whose exchange of scales takes registers
        menu = tuple([x for x in menu if x.block_n < 256])
    if problem.max_sms:  # two blocks might each take an SM
        return menu
    # With few tokens a warp waits for its own decoding or scaling, so a second block fills the gaps.
    if stacks > 1:
        return (*menu, Shape(64, 16, blocks=2))
    has_simple_scales = codes and codes.quantized and codes.span >= 32 and not codes.has_zero_points
    has_spare_registers = has_simple_scales and not (problem.a.indexing or problem.result.operands)
    return (*menu, Shape(128, 32 if has_spare_registers else 16, blocks=2))


def _candidates(
    problem: Problem, offsets_dtype: DType, device: Device, pins: Params
) -> list[tuple[Params, KernelSpec]]:
    _check_pins(problem, device, pins)
    found = {}
    for x in _shapes_for(problem, pins):
        mma_tiles = (len(problem.bs) if x.swap else 1) * (
            x.block_m // MMA_M if x.kernel == "ping_pong" else 1
        )
        if mma_tiles * x.block_n // 2 > _MOST_SUMS or not device.clusters[x.cluster_m * x.cluster_n - 1]:
            continue
        if kernel := _fitted(_parts(problem, offsets_dtype, x), x, device, pins.stages):
            settings = {name: value for name, value in x._asdict().items() if name != "blocks"}
            found[Params(stages=kernel.tiling.stages, split=1, **settings)] = kernel
    if not found:
        remedy = "block_n or stages" if pins.stages else "block_n"
        raise ValueError(
            "params: that grouped kernel needs more registers or shared memory than an SM has. "
            f"Lower {remedy}."
        )
    return list(found.items())


def _check_pins(problem: Problem, device: Device, pins: Params) -> None:
    is_swapped = pins.swap is not False
    if not (is_swapped or _suits_rows(problem)):
        raise ValueError(
            "params: on Hopper, swap=False takes only a grouped product of fp8 with one result, whose rows "
            "are contiguous and aligned to 16 bytes. Use swap=True."
        )
    for name, allowed in (_ALLOWED if is_swapped else _ALLOWED_FOR_ROWS).items():
        if getattr(pins, name) not in (None, *allowed):
            raise ValueError(f"params: for a grouped product, {name} is one of {allowed}")
    if problem.a.indexing and getattr(pins, name := "cluster_m" if is_swapped else "cluster_n") == 2:
        raise ValueError(f"params: gathered rows can't be multicast, so {name} must be 1")
    is_plain = Types.of(problem).is_plain and not (problem.b.storage or problem.transforms[1])
    if pins.kernel == "ping_pong" and not is_plain:
        raise ValueError(
            "params: the grouped ping_pong kernel takes only 16-bit experts with no transform. "
            "Use kernel='persistent'."
        )
    if (size := (pins.cluster_m or 1) * (pins.cluster_n or 1)) > 1 and not device.clusters[size - 1]:
        raise ValueError(f"params: a cluster of {size} blocks doesn't fit in these SMs. Use a smaller one.")


def _shapes_for(problem: Problem, pins: Params) -> Iterable[Shape]:
    """Return the menu with the pins applied. A pinned tile is a swapped one, unless `swap` is pinned too."""
    pinned: dict[str, Any] = {name: value for name, value in pins.pinned().items() if name in Shape._fields}
    if pins.swap is False:
        has_column_scales = Types.of(problem).scale_rows[1] == 1  # which leave registers for half the width
        menu = [x._replace(block_n=128) if has_column_scales else x for x in _ROWS_MENU]
    else:
        menu = [x._replace(cluster_m=1) if problem.a.indexing else x for x in _menu_for(problem)]
        menu += _ROWS_MENU if not pinned and _suits_rows(problem) else ()
    if 2 in (pins.cluster_m, pins.cluster_n):
        pinned = {"cluster_m": 1, "cluster_n": 1} | pinned
    # Another tile than the menu's would have too few registers beside a second block.
    return dict.fromkeys(y for x in menu if (y := x._replace(**pinned)) == x or x.blocks == 1)


def _suits_rows(problem: Problem) -> bool:
    result, is_changed = problem.result, problem.b.storage or problem.transforms[1]
    is_stored_by_tma = problem.n == result.out.cols and store_mode_for(result.outs) == "tma"
    return Types.of(problem).is_fp8 and not is_changed and len(result.outs) == 1 and is_stored_by_tma


def _parts(problem: Problem, offsets_dtype: DType, shape: Shape) -> list[KernelSpec]:
    """Return a shape's kernels with no stages yet, by falling use of shared memory. There may be none."""
    if shape.swap:
        return _swapped_parts(problem, Grouped(offsets_dtype), shape)
    tiling = Tiling(Types.of(problem), True, True, *shape[:4], 0, len(problem.bs), gather=Gather.of(problem))
    output, scheduler = Output.of(problem.result, reads=8, writes=8), GroupedRows(offsets_dtype)
    # A group starts at any token, so no vector can run down a column.
    output = replace(output, operands=tuple([x._replace(by_columns=False) for x in output.operands]))
    epilogues = (RowsEpilogue(output, "tma", *x) for x in ((2, 1), (1, 1), (1, 0)))
    return [KernelSpec(tiling, scheduler, x) for x in epilogues if tiling.warps(_LEAST_SPARE_REGISTERS).fit]


def _swapped_parts(problem: Problem, scheduler: Grouped, shape: Shape) -> list[KernelSpec]:
    result, experts, transform = problem.result.transposed(), problem.b.transposed(), problem.transforms[1]
    is_interleaved = problem.n > result.out.rows  # see `interleaved.py`
    is_narrow = all(x.dtype.itemsize <= 2 for x in result.outs)  # threads store float32 in whole sectors
    by_tma = store_mode_for(result.outs) == "transposed" and is_narrow and not is_interleaved
    # A group starts at any token, so no vector can run along them.
    output = Output.of(result, reads=1, writes=1)
    epilogue = GroupEpilogue(output, "transposed" if by_tma else "threads", is_interleaved=is_interleaved)
    transposed = problem.with_matrices(problem.a, [problem.b]).transposed()
    types, codes, gather = Types.of(transposed), Codes.of(experts), Gather.of(transposed)
    tiling = Tiling(
        types,
        bool(codes) or fits_tma(experts),
        True,
        *shape[:4],
        0,
        ping_pong=shape.kernel == "ping_pong",
        a_count=len(problem.bs),
        gather=gather,
    )
    if codes:
        layers, prefetches = layers_for(codes, shape.block_n), codes.quantized is not None
        if codes.quantized and shape.block_n > 32:  # longer K tiles would spill
            layers = 2 if shape.block_n <= (128 if len(problem.bs) > 1 else 96) else 1
        tiling = replace(tiling, codes=codes, layers=layers, prefetches_scales=prefetches)
    if transform:
        is_ragged = problem.k % types.block_k != 0
        tiling = replace(
            tiling, transform=Transform(Output.of(transform.transposed(), reads=1, writes=1), is_ragged)
        )
    if tiling.ping_pong and not tiling.is_plain:
        return []
    is_safe = tiling.is_plain and not gather  # the registers' estimate is generous for these
    if not (is_safe or epilogue.warps(tiling).fit):
        return []
    return [KernelSpec(tiling, scheduler, replace(epilogue, slots=slots), shape.blocks) for slots in (2, 1)]


def _fitted(kernels: list[KernelSpec], shape: Shape, device: Device, stages: int | None) -> KernelSpec | None:
    """Return the first of the kernels that has room for the most stages."""
    room = device.shared_bytes_per_multiprocessor // shape.blocks - RESERVED_SHARED_BYTES
    counts = [x for x in range(MOST_STAGES, 1, -1) if stages in (None, x)]
    staged = (kernel.with_stages(count) for count in counts for kernel in kernels)
    return next((x for x in staged if x.shared_bytes <= room), None)
