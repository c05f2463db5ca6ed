"""The Hopper kernels that the planner chooses from, and the rules that any params must meet."""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.fragments import Fragment
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.store import StoreMode, store_mode_for
from gemmsmith.kernels.operands.gather import Gather
from gemmsmith.kernels.operands.lookup import LONGEST_SPAN, MOST_SHARED_COLUMNS, Codes
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.dense import Persistent
from gemmsmith.kernels.sm90.schedulers.split_k import RUN, SplitK, SplitKEpilogue
from gemmsmith.kernels.sm90.schedulers.stream_k import StreamK
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.tiles import Tiling, Transform
from gemmsmith.kernels.wgmma import MMA_M, Types
from gemmsmith.lang import F16, I32
from gemmsmith.planner.costs import effort
from gemmsmith.planner.menu import (
    ANY_WIDTH,
    CODED,
    NARROW,
    ONE_WIDTH,
    REDUCING,
    UNSPLIT,
    TileConfig,
    menu_for,
    widths_around,
)

MOST_STAGES = 16
_FEWEST_STAGES, _ENOUGH_STAGES = 2, 4
_ENOUGH_LONG_STAGES = 3  # if each has several layers
_MOST_SPANS = 4  # scales that a row has in a step of codes
_LAYER_COLUMNS = 128  # that such a step holds of B, over all its layers
_LEAST_SPARE_REGISTERS = 24  # beside a main loop's numbers


class Form(NamedTuple):
    """All that a compiled kernel knows about a problem."""

    types: Types
    a_k_major: bool
    b_k_major: bool
    staged_output: Output
    store_mode: StoreMode
    summed_output: Output
    out_is_column_major: bool
    b_count: int
    transform: Transform | None
    codes: Codes | None
    transposes_freely: bool  # the result is column-major, and costs no more to finish for that
    gather: Gather | None
    takes_any_width: bool  # a tile can compute more columns than it stores

    @classmethod
    def of(cls, problem: Problem) -> Form:
        result, down, transform = problem.result, problem.result.is_column_major, problem.transforms[0]
        types = Types.of(problem)
        is_ragged, store_mode = problem.k % types.block_k != 0, store_mode_for(result.whole_outs)
        is_stmatrix = store_mode == "transposed" and all(x.dtype.itemsize == 2 for x in result.whole_outs)
        reads_vectors = all(0 in x.strides[-2:] for x in result.inputs)
        codes, gather = Codes.of(problem.a), Gather.of(problem)
        only_decodes = codes is not None and not (gather or problem.has_several_bs or result.tile)
        is_plain = types.is_plain and (problem.is_plain or only_decodes)
        is_plain = is_plain and not (result.only_once or result.triangle)
        has_boxes = store_mode != "threads" and all(x.dtype.itemsize > 1 for x in result.whole_outs)
        return cls(
            types,
            fits_tma(problem.a) or problem.a.indexing is not None,
            fits_tma(problem.b.transposed()) or problem.b.indexing is not None,
            Output.of(result, reads=8, writes=8),
            store_mode,
            Output.of(result.transposed() if down else result, reads=RUN, writes=RUN),
            down,
            len(problem.bs),
            Transform(Output.of(transform, reads=1, writes=1), is_ragged) if transform else None,
            codes,
            is_plain and is_stmatrix and reads_vectors,
            gather,
            is_plain and has_boxes,
        )


def fewest_layers(codes: Codes) -> int:
    """A K tile takes at least a sector of each row's codes."""
    return max(4 // codes.bits, 1)


def _most_layers(codes: Codes) -> int:
    spans = LONGEST_SPAN if codes.quantized else _MOST_SPANS * codes.span
    return max(fewest_layers(codes), min(128 * 8 // codes.bits, LONGEST_SPAN, spans) // 64)


def layers_for(codes: Codes, block_n: int) -> int:
    """A K tile takes a whole line of codes where they are most of the traffic."""
    columns = 2 * _LAYER_COLUMNS if codes.quantized else _LAYER_COLUMNS
    return max(fewest_layers(codes), min(_most_layers(codes), columns // 2 ** (block_n - 1).bit_length()))


def orientations(problem: Problem) -> dict[bool, Problem]:
    """Return the problem for each `swap` that it allows. Only A can be coded, and only B can be several."""
    found = {} if problem.transforms[1] or problem.b.storage else {False: problem}
    if not (problem.transforms[0] or problem.a.storage or problem.has_several_bs or problem.result.tile):
        found[True] = problem.transposed()
    return found


class Candidate(NamedTuple):
    """A Hopper kernel that can run a product, and the params that name it."""

    params: Params  # `group` is None where the tiles are to go by square bands
    kernel: KernelSpec


class MenuItem(NamedTuple):
    """A candidate that hasn't been built, and may prove invalid."""

    config: TileConfig
    swap: bool
    widths: tuple[int, ...] = ()  # that its kernel takes as an argument

    def built(self, stages: int | None, form: Form, device: Device) -> Candidate:
        if self.widths:
            with contextlib.suppress(ValueError):  # pinned stages may fit only this very width
                return build(self.config, self.swap, stages, form, device, self.widths)
        return build(self.config, self.swap, stages, form, device)


def menu_items(forms: dict[bool, Form], pins: Params, invariant: bool, capped: bool) -> list[MenuItem]:
    """Return the product's menu with the pins applied. It has a form for each `swap` that it allows."""
    first, form = next(iter(forms.items()))
    if pins.swap not in (None, *forms):
        raise ValueError(
            "params: this product's transform, codebook, tuple, tile epilogue or batch_invariant "
            f"needs swap={first}"
        )
    has_widths = forms.get(form.out_is_column_major, form).takes_any_width
    configs = _pinned(_whole_menu(form, pins, has_widths, invariant, capped), pins)
    return list(dict.fromkeys(_with_swaps_and_widths(configs, forms, pins, has_widths, capped)))


def _whole_menu(
    form: Form, pins: Params, has_widths: bool, invariant: bool, capped: bool
) -> tuple[TileConfig, ...]:
    menu: tuple[TileConfig, ...]
    if form.codes:
        menu = CODED
    elif has_widths:
        menu = ANY_WIDTH + ONE_WIDTH
    else:
        hides = pins.kernel == "ping_pong" or effort.of_epilogue(form.staged_output) >= effort.WORTH_HIDING
        menu = menu_for(form.types, ping_pong=hides, transforms=form.transform is not None)
        if form.staged_output.reductions and not form.types.promotes:
            menu += REDUCING
    if invariant:
        menu = (*(x for x in menu if x.split == 1), *(UNSPLIT if form.types.is_plain else ()))
    return menu + NARROW if capped else menu


def _changes(pins: Params) -> dict[str, Any]:
    return {name: value for name, value in pins.pinned().items() if name in TileConfig._fields}


def _pinned(menu: Sequence[TileConfig], pins: Params) -> list[TileConfig]:
    kernel, changes = pins.kernel or ("split_k" if (pins.split or 1) > 1 else None), _changes(pins)
    unpinned = attrgetter(*[x for x in TileConfig._fields if x not in changes])
    distinct = {unpinned(x): x for x in menu if kernel in (None, x.kernel)}
    configs = dict.fromkeys(x._replace(**changes) for x in distinct.values())
    if not configs:
        raise ValueError(f"params: the {kernel} kernel doesn't take fp8, codes or precision='split'")
    if changes:  # a pinned tile may rule out every cluster on the menu
        plain: dict[str, Any] = {x: 1 for x in ("cluster_m", "cluster_n", "split") if x not in changes}
        configs |= dict.fromkeys(x._replace(**plain) for x in configs)
    return list(configs)


def _with_swaps_and_widths(
    configs: Sequence[TileConfig], forms: dict[bool, Form], pins: Params, has_widths: bool, capped: bool
) -> Iterator[MenuItem]:
    """Yield each config with each swap that suits it, and with the widths that its kernel then takes."""
    usual_swap, may_transpose = next(iter(forms.values())).out_is_column_major, not _changes(pins)
    for config, (swap, form) in product(configs, forms.items()):
        is_split_k, widths = config.kernel == "split_k", tuple[int, ...]()
        if has_widths and (form.takes_any_width or is_split_k):
            widths = widths_around(config, b_k_major=form.b_k_major, decodes=bool(form.codes))
        is_free = is_split_k or len(forms) == 1 or (capped and config in NARROW)
        suits = is_free or swap == usual_swap or (widths and form.transposes_freely and may_transpose)
        if swap == pins.swap or (pins.swap is None and suits):
            is_exact = not widths or config in ONE_WIDTH
            if is_exact and (is_free or swap in (usual_swap, pins.swap)):
                yield MenuItem(config, swap)
            if not is_exact or (widths and config in ANY_WIDTH and not pins.block_n):
                yield MenuItem(config._replace(block_n=pins.block_n or widths[-1]), swap, widths)


def _check(config: TileConfig, form: Form, device: Device, widths: Sequence[int]) -> None:
    step = 8 if config.kernel == "split_k" else 16
    if config.block_m > 256 or config.block_m % (8 if config.kernel == "split_k" else MMA_M):
        raise ValueError(
            f"block_m must be 64, 128, 192 or 256, not {config.block_m}. "
            "The split_k kernel also takes the multiples of 8 below those."
        )
    # A tile of two wgmmas decodes each weight half as often. Each block of a pair fetches the B of one.
    is_pair = config.kernel in ("persistent", "stream_k") and (config.block_m, config.cluster_m) == (128, 2)
    may_be_wide = form.codes and form.b_k_major and is_pair and config.block_n <= 384
    if config.block_n % step or (config.block_n > 256 and not may_be_wide):
        raise ValueError(f"block_n must be a multiple of {step} up to 256, not {config.block_n}")
    if config.block_m > 128 and config.block_n > 192:
        raise ValueError(
            f"a {config.block_m} x {config.block_n} tile needs more registers than a thread can have. "
            "Use block_n=192 or less."
        )
    is_transposed = form.codes and form.codes.is_transposed
    if is_transposed and (config.block_m not in (64, 128) or config.kernel == "ping_pong"):
        raise ValueError(
            "codes whose rows don't run along K take a block_m of 64 or 128, and no ping_pong kernel"
        )
    if config.kernel != "split_k" and config.split > 1:
        raise ValueError(f"the {config.kernel} kernel doesn't split K. Use kernel='split_k'.")
    if config.kernel == "ping_pong" and (config.block_m > 128 or config.block_m * config.block_n > 128 * 192):
        raise ValueError("in the ping_pong kernel one warpgroup holds a tile: up to 64 x 256 or 128 x 192")
    is_direct = not (form.types.promotes or form.types.sum_dtype == F16 or form.transform)
    if config.kernel == "stream_k" and (form.gather or not is_direct):
        raise ValueError(
            "the stream_k kernel takes no fp8, transform, gather, fp16 sums or precision='split'"
        )
    if config.kernel == "split_k" and (form.b_count > 1 or form.staged_output.tile):
        raise ValueError("the split_k kernel takes no tile epilogue, and one right operand at a time")
    if config.kernel == "split_k" and form.staged_output.reductions:
        raise ValueError("the split_k kernel stores its values, and a later pass reduces them")
    grain = form.b_count * (64 if form.b_count > 1 and not form.b_k_major else step)
    if config.block_n % (
        math.lcm(grain, form.b_count * Fragment.WIDTH) if form.staged_output.tile else grain
    ):
        raise ValueError(f"block_n={config.block_n} doesn't divide into this product's strips of columns")
    if form.gather and (config.cluster_n if form.gather.is_a else config.cluster_m) > 1:
        name = "cluster_n" if form.gather.is_a else "cluster_m"
        raise ValueError(f"gathered rows can't be multicast, so {name} must be 1")
    if config.cluster_m not in (1, 2, 4) or config.cluster_n not in (1, 2, 4):
        raise ValueError("cluster_m and cluster_n must be 1, 2 or 4")
    largest = max(size for size, count in enumerate(device.clusters, start=1) if count)
    if config.cluster > largest:
        raise ValueError(
            f"cluster_m * cluster_n * split is {config.cluster}; a cluster here has up to {largest} blocks"
        )
    if form.b_k_major and config.block_n // form.b_count % (8 * config.cluster_m) and not widths:
        raise ValueError(
            f"with cluster_m={config.cluster_m}, block_n must be a multiple of {8 * config.cluster_m}, "
            "since each block fetches a share of B's tile"
        )


def _check_types(tiling: Tiling) -> None:
    types, block_n = tiling.types, tiling.block_n
    if types.sum_dtype == I32 and block_n > 24 and block_n % 16:
        raise ValueError(f"for integers, block_n must be 8, 24 or a multiple of 16, not {block_n}")
    if types.in_halves and tiling.mma_tiles > 1:
        raise ValueError(f"with precision='split', block_m must be 192 or less, not {tiling.rows}")
    is_crowded = types.promotes or tiling.transform or tiling.codes or tiling.gather
    if is_crowded and not tiling.warps(_LEAST_SPARE_REGISTERS).fit:
        raise ValueError(
            f"for this product, a {tiling.block_m} x {block_n} tile needs more registers than a thread can "
            "have. Use a smaller block_n."
        )


def build(
    config: TileConfig,
    swap: bool,
    stages: int | None,
    form: Form,
    device: Device,
    widths: tuple[int, ...] = (),
) -> Candidate:
    """With `widths`, the kernel takes its tile's width as an argument, and `block_n` is one of them."""
    settings = {name: value for name, value in config._asdict().items() if name != "blocks"}
    narrowed, config = config.block_n, config._replace(block_n=max(widths, default=config.block_n))
    _check(config, form, device, widths)
    shape = round_up(config.block_m, MMA_M), config.block_n, config.cluster_m, config.cluster_n
    ping_pong, transform = config.kernel == "ping_pong", form.transform
    if transform and config.kernel == "split_k":  # a block's steps may all be past the end
        transform = transform._replace(masks_k=True)
    tiling = Tiling(form.types, form.a_k_major, form.b_k_major, *shape, 0, form.b_count, ping_pong, transform)
    tiling = replace(tiling, gather=form.gather, triangle=form.staged_output.triangle)
    if form.codes:
        tiling = replace(tiling, codes=form.codes, layers=layers_for(form.codes, config.block_n))
    if widths:
        tiling = replace(tiling, widths=widths, narrowed=narrowed)
    _check_types(tiling)
    if config.kernel == "split_k":
        adding = SplitKEpilogue(form.summed_output, form.out_is_column_major)
        kernel = KernelSpec(replace(tiling, trimmed=config.block_m), SplitK(config.split), adding)
    else:
        scheduler = StreamK() if config.kernel == "stream_k" else Persistent()
        kernel = KernelSpec(tiling, scheduler, Staged(form.staged_output, form.store_mode))
    kernel = _with_longer_k_tiles(kernel, stages, device)
    tiling, epilogue = kernel.tiling, kernel.epilogue
    if ping_pong and not kernel.warps.fit:
        raise ValueError(
            "with these outputs, a thread has too few registers for that tile. Use a smaller block_n."
        )

    @cache
    def size(count: int) -> int:
        return kernel.with_stages(count).shared_bytes

    half = device.shared_bytes_per_multiprocessor // 2 - RESERVED_SHARED_BYTES

    def most_stages(room: int) -> int:
        return _FEWEST_STAGES + bisect_right(range(_FEWEST_STAGES + 1, MOST_STAGES + 1), room, key=size)

    if stages is None:
        room = half if config.blocks == 2 else device.shared_bytes
        stages = most_stages(room)
        if isinstance(epilogue, Staged):  # a deep pipeline can spare stages for the epilogue's arrays
            wanted = replace(epilogue, load_stages=2).shared_bytes(tiling) - epilogue.shared_bytes(tiling)
            enough = _ENOUGH_STAGES if tiling.layers == 1 else _ENOUGH_LONG_STAGES
            stages = max(most_stages(room - wanted), min(stages, enough))
    if not _FEWEST_STAGES <= stages <= MOST_STAGES:
        raise ValueError(f"stages must be from {_FEWEST_STAGES} to {MOST_STAGES}, not {stages}")
    if size(stages) > device.shared_bytes:
        raise ValueError(
            f"{stages} stages of a {config.block_m} x {config.block_n} tile need {size(stages):,} bytes of "
            f"shared memory; this GPU has {device.shared_bytes:,}. "
            f"Use stages={most_stages(device.shared_bytes)}."
        )
    is_crowded = form.codes and (config.block_n > MOST_SHARED_COLUMNS or form.gather)
    blocks = 2 if size(stages) <= half and kernel.warps.two_blocks_fit and not is_crowded else 1
    spare = (half if blocks == 2 else device.shared_bytes) - size(stages)
    if isinstance(epilogue, Staged):
        epilogue = _with_spare_memory(epilogue, tiling, spare)
    kernel = KernelSpec(replace(kernel.tiling, stages=stages), kernel.scheduler, epilogue, blocks)
    return Candidate(Params(**settings, swap=swap, stages=stages), kernel)


def _with_longer_k_tiles(kernel: KernelSpec, stages: int | None, device: Device) -> KernelSpec:
    """Double the K tile of codes, if enough stages still fit.

    The start of a K tile delays a decoding warp. Only the MMAs of the widest tiles hide that.
    """
    t = kernel.tiling
    if not t.codes or t.ping_pong or t.block_m != 128 or not 64 < t.block_n <= 192:
        return kernel
    if kernel.scheduler.split > 1 and t.layers > 1:  # the parts of K would be too uneven
        return kernel
    longer = replace(kernel, tiling=replace(t, layers=min(2 * t.layers, _most_layers(t.codes))))
    fits = longer.with_stages(stages or _ENOUGH_LONG_STAGES).shared_bytes <= device.shared_bytes
    return longer if fits else kernel


def _with_spare_memory(epilogue: Staged, tiling: Tiling, spare: int) -> Staged:
    """Give spare shared memory to the subtiles on their way in and to those on their way out, by turns."""
    size, subtiles = epilogue.shared_bytes(tiling), len(epilogue.subtiles(tiling).in_order)
    room, loads = size + spare, [{"load_stages": count} for count in range(1, 5)]
    slots = [{"slots": count} for count in range(2, subtiles + 1)]
    for wish in loads[:2] + slots[:1] + loads[2:] + slots[1:]:
        larger = replace(epilogue, **wish)  # type: ignore[arg-type]
        if size < larger.shared_bytes(tiling) <= room:
            epilogue, size = larger, larger.shared_bytes(tiling)
    return epilogue
