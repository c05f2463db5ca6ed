"""A product whose right operand is a stack of experts, on whichever kernel suits the GPU and the types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.gathers import row_gather
from gemmsmith.core.params import Params
from gemmsmith.core.problem import ROW_STRIDE, FormatArrays, Matrix, Problem, Result
from gemmsmith.expression import IDENTITY
from gemmsmith.formats.quantization import Quantization
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.copies import column_order, dequantization
from gemmsmith.kernels.epilogue import grouped_elementwise
from gemmsmith.kernels.grids import grouped as grouped_grid
from gemmsmith.kernels.grids.parts import TiledKernel
from gemmsmith.kernels.operands.lookup import Codes, can_decode, places_of
from gemmsmith.kernels.schedulers.groups import most_pieces
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers import group_tiles
from gemmsmith.kernels.sm90.transformed_operand import can_apply
from gemmsmith.lang import F16, F32, DType
from gemmsmith.planner import grouped, tiled
from gemmsmith.planner.choice import Choice, square_group, updated
from gemmsmith.planner.families import hopper, mma, portable
from gemmsmith.planner.families.gathering import as_if_strided, gathers
from gemmsmith.planner.interleaved import interleaved_pair, whole_stack
from gemmsmith.planner.launches import Fusion, Launches
from gemmsmith.planner.products import product_of

KERNELS: tuple[str, ...] = (*grouped.KERNELS, "mma", "portable")
_PURPOSE = "the groups' products and their epilogue"
# Of decoded experts at a time. Fewer bytes would leave a product too few tiles to keep every SM busy.
_MOST_COPIED_BYTES = 2**27
# A kernel's params, their reason, and its launch for some of the groups, or else its stand-in's
_Chosen = tuple[Params, Callable[[], str], Callable[[range, bool], Launch]]


def _plain(problem: Problem) -> Problem:
    """Return the problem with each stack as a right operand, whose batch axis counts the experts."""
    return problem.with_matrices(problem.a, [x.storage.arrays[0] for x in problem.bs if x.storage])


def kernel_for(problem: Problem, device: Device, pins: Params) -> str:
    """Choose by the types, as they are after any transform. "persistent" stands for both Hopper kernels."""
    if pins.kernel not in (None, *KERNELS):
        raise ValueError(f"params: a grouped product's kernel is one of {', '.join(KERNELS)}")
    if pins.splits_k:
        raise ValueError("params: a grouped product doesn't split K")
    a, b = (
        Matrix(x.slot, transform.out.dtype if transform else x.dtype, x.shape, x.strides)
        for x, transform in zip((problem.a, problem.b), problem.transforms, strict=True)
    )
    problem = replace(problem, a=a, bs=(b,), transforms=(None, None))
    refusals = {
        "persistent": "takes no groups of float32" if a.dtype == F32 else hopper.refusal(problem, device),
        "mma": mma.refusal(problem, device),
        "portable": None,
    }
    pinned = "persistent" if pins.kernel in grouped.KERNELS else pins.kernel
    if pinned and refusals[pinned]:
        raise ValueError(f"params: the {pins.kernel} kernel {refusals[pinned]}")
    return pinned or next(name for name, refusal in refusals.items() if not refusal)


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    """`add` makes any copy of the experts itself, since it knows that they are a stack."""
    plain = _plain(problem)
    name = kernel_for(plain, device, pins)
    if name == "portable":
        reads_a = row_gather(problem.a) is not None and not (pins.pack or problem.transforms[0])
    else:
        reads_a = gathers(problem, pins) and not (name == "mma" and is_fp8(problem.a.dtype))
    if not problem.has_several_bs or problem.transforms[1]:
        return Fusion(reads_a, b=True)
    if name == "persistent" and _whole_stack(problem, pins):
        return Fusion(reads_a, b=True, b_count=2)
    pair = [x.transposed() for x in plain.bs[-2:]]
    if any(x.storage and (pins.pack or places_of(x) or not can_decode(x)) for x in pair):
        return Fusion(reads_a, b=True)
    are_alike = len({(x.strides, x.alignment, Codes.of(x)) for x in pair}) == 1
    has_room = (pins.swap is False or (pins.block_n or 0) < 256) and name == "persistent"
    return Fusion(reads_a, b=True, b_count=2 if are_alike and has_room else 1)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    assert problem.b.storage
    offsets, plain = problem.b.storage.arrays[1], _plain(problem)
    name, groups = kernel_for(plain, device, pins), offsets.shape[0]
    if not (problem.k and groups):
        launch = grouped_elementwise.launch(problem.result, offsets, len(problem.bs), device.multiprocessors)
        launches.add(launch, "the epilogue of zeros, since K is 0")
        return Choice(Params(), launch, "There is nothing to multiply.", problem)
    if most_pieces(problem.m, groups, 16) * ceil_div(problem.n, 64) >= 2**30:
        raise ValueError(
            "this grouped product has too many tiles for one launch. Take fewer tokens at a time."
        )
    is_changed = bool(plain.transforms[1] or plain.b.storage)
    packs = is_changed and (bool(pins.pack) or name != "persistent" or not _can_fuse(plain))
    chunks: Iterable[range] = [range(groups)]
    if packs:
        plain, chunks = _with_plain_experts(launches, plain, groups)
    elif places_of(plain.b):
        plain = _in_stored_order(launches, plain, offsets)
    if name == "persistent" and (whole := _whole_stack(problem, pins)):
        plain = plain.with_matrices(plain.a, [whole])
    if name != "portable":
        plain = _readable(launches, plain, F16 if name == "mma" and is_fp8(plain.a.dtype) else None)
    choose = _by_wgmma if name == "persistent" else partial(_by_tiles, name)
    params, why, launch_of = choose(plain, offsets, device, pins)
    for chosen in chunks:
        launches.add(launch := launch_of(chosen, False), _PURPOSE, partial(launch_of, chosen, True))
    return Choice(updated(params, pack=packs) if is_changed else params, launch, why, plain)


def _whole_stack(problem: Problem, pins: Params) -> Matrix | None:
    pair = None if pins.pack else interleaved_pair(problem)
    return whole_stack(pair[0]) if pair else None


def _can_fuse(problem: Problem) -> bool:
    """Return whether the Hopper kernel can decode or transform the experts as it loads them."""
    experts, transform = problem.b.transposed(), problem.transforms[1]
    if not transform:
        is_along_rows = can_decode(experts.transposed()) and not places_of(experts)  # as in a gradient
        return is_along_rows or can_decode(_without_places(experts))
    return not experts.storage and transform.out.dtype == experts.dtype and can_apply(transform.transposed())


def _without_places(x: Matrix) -> Matrix:
    """Return the experts with their columns in the order in which they are stored."""
    if not (x.storage and isinstance(form := x.storage.format, Quantization) and "places" in form.extras):
        return x
    arrays = [y for name, y in form.named(x.storage.arrays).items() if name != "places"]
    form = replace(form, extras=tuple([name for name in form.extras if name != "places"]))
    return replace(x, indexing=FormatArrays(form, tuple(arrays)))


def _in_stored_order(launches: Launches, problem: Problem, offsets: Matrix) -> Problem:
    """Copy each group's tokens with K in the order in which its expert stores it."""
    places, tokens = places_of(problem.b), launches.scratch_rows(problem.a)
    assert places
    launch = column_order.launch(problem.a, places, tokens, offsets)
    launches.add(launch, "put K in the order of each expert's groups")
    return problem.with_matrices(tokens, [_without_places(problem.b)])


def _with_plain_experts(launches: Launches, problem: Problem, groups: int) -> tuple[Problem, Iterable[range]]:
    """Copy the one stack of experts, decoded and transformed. Also return the groups of each chunk of it."""
    experts, transform = problem.b, problem.transforms[1]
    chunks: Iterable[range] = [range(groups)]
    if experts.storage:
        stack = experts.transposed() if experts.is_transposed else experts
        _, rows, cols = stack.shape
        coded = stack.viewed((1, groups * rows, cols), (0, ROW_STRIDE, 1))
        most = max(1, _MOST_COPIED_BYTES // (rows * cols * stack.dtype.itemsize))
        if groups > most and not transform and dequantization.can_read(coded):
            at_once = ceil_div(groups, ceil_div(groups, most))
            dense = launches.scratch_rows(coded.viewed((1, at_once * rows, cols)))
            chunks = _decoded_in_chunks(launches, coded, dense, rows)
        else:
            dense = launches.readable(coded, "the experts", by_rows=True)
        shape, strides = (dense.rows // rows, rows, cols), dense.strides[-2:]
        dense = dense.viewed(shape, (rows * strides[0], *strides))
        experts = dense.transposed() if experts.is_transposed else dense
    if transform:
        experts = launches.transformed(
            experts, transform.map(lambda x: x.viewed(experts.shape)), "the experts"
        )
    return replace(problem, bs=(experts,), transforms=(None, None)), chunks


def _decoded_in_chunks(launches: Launches, coded: Matrix, dense: Matrix, rows: int) -> Iterator[range]:
    """Add a launch that fills `dense` with the next experts, each of `rows`, and yield their groups."""
    for first in range(0, coded.rows, dense.rows):
        part = dense.viewed((1, min(dense.rows, coded.rows - first), dense.cols))
        chosen = range(first // rows, (first + part.rows) // rows)
        purpose = f"decode the experts {chosen.start} to {chosen.stop - 1}"
        launches.add(dequantization.launch(coded, part, first), purpose)
        yield chosen


def _readable(launches: Launches, problem: Problem, dtype: DType | None) -> Problem:
    """Copy any operand that the tensor cores' kernels can't read. They transpose only 16-bit values."""
    a = (
        problem.a
        if problem.a.indexing
        else launches.readable(problem.a, "the tokens", dtype=dtype, by_rows=True)
    )
    readable = partial(launches.readable, name="the experts", dtype=dtype, by_rows=a.dtype.itemsize == 1)
    return problem.with_matrices(
        a, [x if x.storage else readable(x.transposed()).transposed() for x in problem.bs]
    )


def _by_wgmma(problem: Problem, offsets: Matrix, device: Device, pins: Params) -> _Chosen:
    prices = grouped.prices_of(product_of(problem), offsets.shape[0], offsets.dtype, device, pins)
    params, kernel = prices.table[problem.m]

    def band_for(x: KernelSpec) -> int:
        assert isinstance(x.scheduler, group_tiles.GroupSchedulerSpec)
        (tokens, columns), at_once = x.scheduler.sides(x.tiling), device.clusters[x.cluster - 1]
        return pins.group or square_group(at_once, tokens.total, columns.total * len(problem.bs))

    def launch_of(chosen: range, stands_in: bool) -> Launch:
        x = prices.stand_in if stands_in else kernel
        room = device.clusters[x.cluster - 1] * x.blocks_per_multiprocessor
        return group_tiles.launch(x, problem, offsets, chosen, band_for(x), room)

    return updated(params, group=band_for(kernel)), partial(prices.reason, problem.m), launch_of


def _by_tiles(name: str, problem: Problem, offsets: Matrix, device: Device, pins: Params) -> _Chosen:
    if pins.swap:
        raise ValueError(f"params: the {name} kernel can't swap a grouped product")
    typical = _as_batches(problem, offsets.shape[0])
    prices, params, kernel = best_tile(name, typical, device, pins)

    def launch_of(chosen: range, stands_in: bool) -> Launch:
        x = prices.stand_in_for(kernel)[0] if stands_in else kernel
        return grouped_grid.launch(x, problem, offsets, chosen, params.group or 1)

    return params, partial(prices.reason, typical.m), launch_of


def best_tile(
    name: str, typical: Problem, device: Device, pins: Params
) -> tuple[tiled.Prices, Params, TiledKernel]:
    """Choose the `mma` or portable kernel's tile for a batched product that is like the grouped one."""
    pins = updated(pins, kernel=name, swap=False, split=1)
    prices = tiled.prices_of(name, mma.menu if name == "mma" else portable.menu, typical, device, pins)
    _, params, kernel, _ = prices.table[typical.m]
    at_once = device.multiprocessors * kernel.blocks_per_multiprocessor
    band = pins.group or square_group(at_once, kernel.block_m, kernel.block_n)
    return prices, updated(params, group=band), kernel


def _as_batches(problem: Problem, groups: int) -> Problem:
    """Return a batched product to price, whose groups are all alike and have a ragged tile."""
    used = min(groups, problem.m)
    rows = ceil_div(problem.m, used) | 1
    if problem.a.indexing:
        problem = as_if_strided(problem)
    a, b = problem.a.viewed((used, rows, problem.k)), problem.b.viewed((used, problem.k, problem.n))
    out = problem.result.out
    out = out.viewed((used, rows, problem.n), (1, *out.strides[-2:]))  # only its size and direction count
    return problem.with_matrices(a, [b], Result(out, IDENTITY, acc_dtype=problem.result.acc_dtype))
