"""A product whose right operand is a stack of experts, on whichever kernel suits the GPU and the types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
from gemmsmith.lang import F16, F32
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


def _plain(problem: Problem) -> Problem:
    """Return the problem with each stack as a right operand, whose batch axis counts the experts."""
    return problem.with_matrices(problem.a, [x.storage.arrays[0] for x in problem.bs if x.storage])


def _as_multiplied(problem: Problem) -> Problem:
    """Return the problem with plain operands of the types that are multiplied."""
    a, b = (
        Matrix(x.slot, transform.out.dtype if transform else x.dtype, x.shape, x.strides)
        for x, transform in zip((problem.a, problem.b), problem.transforms, strict=True)
    )
    return replace(problem, a=a, bs=(b,), transforms=(None, None))


def kernel_for(problem: Problem, device: Device, pins: Params) -> str:
    """Choose by the types, as they are after any transform. "persistent" stands for both Hopper kernels."""
    if pins.kernel not in (None, *KERNELS):
        raise ValueError(f"params: a grouped product's kernel is one of {', '.join(KERNELS)}")
    if pins.splits_k:
        raise ValueError("params: a grouped product doesn't split K")
    refusals = {
        "persistent": "takes no groups of float32"
        if problem.a.dtype == F32
        else hopper.refusal(problem, device),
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
    name = kernel_for(_as_multiplied(plain), device, pins)
    if name == "portable":
        reads_a = row_gather(problem.a) is not None and not (pins.pack or problem.transforms[0])
    else:
        reads_a = gathers(problem, pins) and not (name == "mma" and is_fp8(problem.a.dtype))
    if not problem.has_several_bs or problem.transforms[1]:
        return Fusion(reads_a, b=True)
    if name == "persistent" and _whole_stack(problem, pins):
        return Fusion(reads_a, b=True, b_count=2)
    pair = [x.transposed() for x in plain.bs[-2:]]
    if any(x.storage and (pins.pack or not _can_decode(x)) for x in pair):
        return Fusion(reads_a, b=True)
    are_alike = len({(x.strides, x.alignment, Codes.of(x)) for x in pair}) == 1
    has_room = (pins.swap is False or (pins.block_n or 0) < 256) and name == "persistent"
    return Fusion(reads_a, b=True, b_count=2 if are_alike and has_room else 1)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    assert problem.b.storage
    offsets, plain = problem.b.storage.arrays[1], _plain(problem)
    name, groups = kernel_for(_as_multiplied(plain), device, pins), offsets.shape[0]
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
    if name == "persistent":
        if whole := _whole_stack(problem, pins):
            plain = plain.with_matrices(plain.a, [whole])
        choice = _add_persistent(launches, plain, offsets, chunks, device, pins)
    else:
        choice = _add_tiled(launches, plain, offsets, chunks, device, updated(pins, kernel=name))
    return choice._replace(params=updated(choice.params, pack=packs)) if is_changed else choice


def _whole_stack(problem: Problem, pins: Params) -> Matrix | None:
    pair = None if pins.pack else interleaved_pair(problem)
    return whole_stack(pair[0]) if pair else None


def _can_decode(experts: Matrix) -> bool:
    return can_decode(experts) and not places_of(experts)


def _can_fuse(problem: Problem) -> bool:
    """Return whether the Hopper kernel can decode or transform the experts as it loads them."""
    experts, transform = problem.b.transposed(), problem.transforms[1]
    if not transform:
        return can_decode(_without_places(experts))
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


def _add_persistent(
    launches: Launches,
    problem: Problem,
    offsets: Matrix,
    chunks: Iterable[range],
    device: Device,
    pins: Params,
) -> Choice:
    a = problem.a if problem.a.indexing else launches.readable(problem.a, "the tokens", by_rows=True)
    by_rows = a.dtype.itemsize == 1  # wgmma transposes only 16-bit values
    bs = [
        x if x.storage else launches.readable(x.transposed(), "the experts", by_rows=by_rows).transposed()
        for x in problem.bs
    ]
    problem = problem.with_matrices(a, bs)
    prices = grouped.prices_of(product_of(problem), offsets.shape[0], offsets.dtype, device, pins)
    _, params, kernel = prices.table[problem.m]

    def band_for(x: KernelSpec) -> int:
        assert isinstance(x.scheduler, group_tiles.GroupSchedulerSpec)
        tokens, columns = x.scheduler.sides(x.tiling)
        return pins.group or square_group(
            device.clusters[x.cluster - 1], tokens.total, columns.total * len(bs)
        )

    def launch_of(chosen: range, x: KernelSpec | None = None) -> Launch:
        x = x or prices.stand_in
        room = device.clusters[x.cluster - 1] * x.blocks_per_multiprocessor
        return group_tiles.launch(x, problem, offsets, chosen, band_for(x), room)

    for chosen in chunks:
        launches.add(launch := launch_of(chosen, kernel), _PURPOSE, partial(launch_of, chosen))
    params = updated(params, group=band_for(kernel))
    return Choice(params, launch, partial(prices.reason, problem.m), problem)


def _add_tiled(
    launches: Launches,
    problem: Problem,
    offsets: Matrix,
    chunks: Iterable[range],
    device: Device,
    pins: Params,
) -> Choice:
    if pins.swap:
        raise ValueError(f"params: the {pins.kernel} kernel can't swap a grouped product")
    a, b = problem.a, problem.b
    if pins.kernel == "mma":
        dtype = F16 if is_fp8(a.dtype) else None
        a = a if a.indexing else launches.readable(a, "the tokens", dtype=dtype, by_rows=True)
        by_rows = a.dtype.itemsize == 1  # ldmatrix transposes only 16-bit values
        b = launches.readable(b.transposed(), "the experts", dtype=dtype, by_rows=by_rows).transposed()
    problem = problem.with_matrices(a, [b])
    menu = mma.menu if pins.kernel == "mma" else portable.menu
    pins = updated(pins, swap=False, split=1)
    typical = _as_batches(problem, offsets.shape[0])
    prices = tiled.prices_of(str(pins.kernel), menu, typical, device, pins)
    _, params, kernel, _ = prices.table[typical.m]
    band = band_of(kernel, device, pins)

    def stand_in(chosen: range) -> Launch:
        other, _ = prices.stand_in_for(kernel)
        return grouped_grid.launch(other, problem, offsets, chosen, band)

    for chosen in chunks:
        launch = grouped_grid.launch(kernel, problem, offsets, chosen, band)
        launches.add(launch, _PURPOSE, partial(stand_in, chosen))
    return Choice(updated(params, group=band), launch, partial(prices.reason, typical.m), problem)


def band_of(kernel: TiledKernel, device: Device, pins: Params) -> int:
    at_once = device.multiprocessors * kernel.blocks_per_multiprocessor
    return pins.group or square_group(at_once, kernel.block_m, kernel.block_n)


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
