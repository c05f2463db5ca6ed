"""The kernel that uses `mma.sync`, on the tensor cores of sm_80 and later."""

from __future__ import annotations

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.operators import conjugates_of, is_sum_of_products
from gemmsmith.core.params import Params
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.sm80.accumulators import Tile
from gemmsmith.kernels.sm80.mma import Mma
from gemmsmith.kernels.sm80.operands import NARROWEST_ASYNC_COPY, SHORT_K_BYTES, Side, row_alignment
from gemmsmith.kernels.sm80.transforms import LONG, instructions
from gemmsmith.lang import BF16, F16, F32, F64, I8, U8, DType
from gemmsmith.planner.choice import Choice, with_pinned_tile
from gemmsmith.planner.costs import packing
from gemmsmith.planner.costs.tiled import mma_operations_per_us, needs_l1
from gemmsmith.planner.families import tiled
from gemmsmith.planner.families.gathering import gathers
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches

KERNELS: tuple[str, ...] = ("mma",)

_NARROW = 32  # rows or columns
_SHORT = 32  # K
# A block of eight warps shares its SM with at most one other, so a short K leaves its start and end exposed.
_EIGHT_WARP_K, _EIGHT_WARP_F64_K = 96, 1024
_FEW_TERMS = 2**27
_MOST_BLOCKING_K = 256  # for loads that pass through registers, and so wait for memory in every step
_FEW_ROWS_PER_BYTE = 128  # of an element
_FEWEST_WARPS = 8  # on an SM
_MOST_STAGES = 12
_MANY_COPIES = 32  # by each thread, in a step
_FAST_F64 = "sm_80", "sm_90", "sm_100"  # the GPUs whose tensor cores speed up float64
_SMALL_TILES = Tile(64, 64, 32, 32), Tile(32, 128, 32, 32), Tile(16, 128, 16, 32)
_TILES = Tile(128, 256, 64, 64), Tile(128, 128, 64, 64), Tile(64, 128, 32, 64), *_SMALL_TILES
# F64's sums, and the rounding of F32 to tf32, take registers that a warp of 64 x 64 doesn't leave.
_WIDE_TILES = Tile(128, 128, 64, 32), Tile(128, 64, 64, 32), *_SMALL_TILES
_NARROW_TILES = (
    Tile(128, 32, 32, 32),
    Tile(128, 16, 32, 16),
    Tile(64, 32, 16, 32),
    Tile(64, 16, 16, 16),
    Tile(32, 64, 16, 32),
    Tile(32, 32, 16, 16),
    Tile(16, 64, 16, 16),
    Tile(16, 16, 16, 16),
)
_EIGHT_WARP_TILES = Tile(128, 64, 32, 32), Tile(64, 128, 32, 32)  # where the menu has none of that size
_OPERATOR_TILES = Tile(128, 128, 64, 32), Tile(128, 64, 32, 32), *_SMALL_TILES, Tile(32, 64, 16, 32)
# With 32-bit operands, a thread of the other tiles has so many copies that it would spill.
_WIDE_OPERATOR_TILES = Tile(128, 64, 32, 32), Tile(32, 64, 16, 32)


def architecture_refusal(device: Device) -> str | None:
    architecture = device.architecture
    if not architecture.startswith("sm_") or int(architecture.removeprefix("sm_")) < 80:
        return f"needs an NVIDIA GPU of sm_80 or later, and {device.name} is {architecture}"
    return None


def refusal(problem: Problem, device: Device) -> str | None:
    architecture, dtype = device.architecture, _multiplied_as(problem, problem.a.dtype)
    if reason := architecture_refusal(device):
        return reason
    if not (is_sum_of_products(problem.operator) or problem.operator.terms):
        return "takes no operator but a gs.MmaOperator"
    if problem.operator.takes_complex and not (dtype == F64 and _is_bare(problem) and _copied_bytes(problem)):
        return "takes complex numbers only with float64 sums, and with contiguous rows or columns"
    if any(problem.scales):
        return "doesn't take scales by blocks"
    if packing.keeps_codes(problem) and not (_can_decode(problem) or problem.batch_invariant):
        return "would need a dense copy of a Codebook, which a product with so few rows doesn't make"
    if dtype == F32 and problem.precision != "tf32":
        return "multiplies float32 only with precision='tf32' or acc_dtype=float64"
    if dtype not in (F16, BF16, F32, F64, I8, U8):
        return f"doesn't multiply {dtype}"
    if dtype == F64 and architecture not in _FAST_F64:
        return f"sums in float64 only on {', '.join(_FAST_F64)}, and {device.name} is {architecture}"
    return None


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    if not problem.reads_through:
        return NO_FUSION

    def fuses(operands: list[Matrix], transform: Result | None, across: int) -> bool:
        if transform is None and any(x.storage for x in operands):
            return _can_decode(problem) and (
                packing.keeps_codes(problem) if pins.pack is None else not pins.pack
            )
        if transform is None or pins.pack or not all(_is_read_in_place(problem, x, device) for x in operands):
            return False
        if problem.sum_dtype == F64 and instructions(transform.expression) >= LONG:  # it would spill
            return False
        return (
            pins.pack is False
            or packing.copy_saves_us(operands[0], transform, ceil_div(across, 128), device) < 0
        )

    (of_a, of_b), bs = problem.transforms, [x.transposed() for x in problem.bs]
    is_gathered = gathers(problem, pins) and problem.a.dtype == _read_as(problem, problem.a.dtype, device)
    return Fusion(is_gathered or fuses([problem.a], of_a, problem.n), fuses(bs, of_b, problem.m))


def _can_decode(problem: Problem) -> bool:
    """Return whether each coded operand is one matrix, gives runs of 16 bytes, and has no transform."""
    of_a, of_b = problem.transforms
    return all(
        not transform
        and x.dtype in (F16, BF16)
        and not any(x.strides[:-2])
        and Access.of(x.transposed() if x.is_column_major else x, 8).vector == 8
        for x, transform in ((problem.a, of_a), *((b.transposed(), of_b) for b in problem.bs))
        if x.storage
    )


def _by_rows(dtype: DType) -> bool:
    """ldmatrix transposes only 16-bit values, and F64 is loaded an element at a time."""
    return dtype.itemsize in (1, 4)


def _is_read_in_place(problem: Problem, x: Matrix, device: Device) -> bool:
    """`x` has K as its last axis."""
    fits = fits_tma(x) or (not _by_rows(x.dtype) and fits_tma(x.transposed()))
    return fits and x.dtype == _read_as(problem, x.dtype, device)


def _is_light(transform: Result) -> bool:
    """Return whether a transform fits in the few registers that the largest warps leave."""
    is_bare = not (transform.operands or transform.knows_position)
    return is_bare and transform.out.dtype != F64 and instructions(transform.expression) <= 4


def may_win(problem: Problem, device: Device) -> bool:
    """This kernel has narrower tiles than Hopper's own, and reads unaligned rows without a copy."""
    if problem.a.dtype.itemsize != 2 or not _is_bare(problem):
        return False
    is_unaligned = not all(fits_tma(x) or fits_tma(x.transposed()) for x in (problem.a, problem.b))
    is_small = problem.k <= _SHORT or max(problem.m, problem.n) <= _NARROW
    return is_small or (is_unaligned and _is_copy_wasted(problem))


def _is_bare(problem: Problem) -> bool:
    """Return whether a problem is plain enough for narrow tiles, and for more blocks on an SM."""
    is_special = problem.result.reductions or problem.batch_invariant or problem.precision == "halves"
    is_plain = not (problem.has_several_bs or problem.reads_through or problem.result.tile)
    return is_plain and is_sum_of_products(problem.operator) and not is_special


def _is_copy_wasted(problem: Problem) -> bool:
    """Return whether the kernel loads so little that narrow loads cost less than an aligned copy."""
    is_quick = problem.k <= _SHORT or problem.a.batches * problem.m * problem.n * problem.k <= _FEW_TERMS
    return is_quick or min(problem.m, problem.n) <= _FEW_ROWS_PER_BYTE * problem.a.dtype.itemsize


def _is_read_unaligned(problem: Problem, x: Matrix, dtype: DType) -> bool:
    """Return whether `x`, with K as its last axis, is read in place even if TMA couldn't read it."""
    may_transpose = x.dtype.itemsize == 2 or problem.sum_dtype == F64
    alignment = max(row_alignment(x), row_alignment(x.transposed()) * may_transpose)
    is_suited = _is_bare(problem) and x.dtype == dtype and x.dtype.itemsize > 1
    may_block = problem.k <= _MOST_BLOCKING_K or max(problem.m, problem.n) <= 2 * _NARROW  # each is read once
    narrowest = x.dtype.itemsize if may_block else NARROWEST_ASYNC_COPY
    return is_suited and alignment >= (narrowest if _is_copy_wasted(problem) else VECTOR_BYTES)


def add(launches: Launches, problem: Problem, device: Device, pins: Params, name: str = "mma") -> Choice:
    operands, start = [], len(launches.launches)
    for side, x in (("a", problem.a), ("b", problem.b.transposed())):
        dtype = _read_as(problem, x.dtype, device)
        is_ready = x.indexing or problem.operator.takes_complex or _is_read_unaligned(problem, x, dtype)
        operands.append(x if is_ready else launches.readable(x, side, dtype=dtype, by_rows=_by_rows(dtype)))
    launches.join_pair(start)
    packed = problem.with_matrices(operands[0], [operands[1].transposed(), *problem.bs[1:]])
    return tiled.add(name, dense_menu, launches, packed, device, pins)


def _multiplied_as(problem: Problem, dtype: DType) -> DType:
    return F64 if problem.sum_dtype == F64 else F16 if is_fp8(dtype) else dtype


def _read_as(problem: Problem, dtype: DType, device: Device) -> DType:
    """Hopper's deeper MMA for F64 has tf32's fragments, so F32 can be widened in registers."""
    return F32 if dtype == F32 and device.architecture == "sm_90" else _multiplied_as(problem, dtype)


def dense_menu(problem: Problem, device: Device, pins: Params) -> list[Mma]:
    return menu(problem, device, pins, is_bare=_is_bare(problem) and problem.a.dtype.itemsize > 1)


def menu(problem: Problem, device: Device, pins: Params, *, is_bare: bool = False) -> list[Mma]:
    pinned = with_pinned_tile("mma", _tiles(problem, is_bare), pins)
    if pins.stages == 1:
        raise ValueError("params: the mma kernel needs 2 stages or more, not 1")
    kernels = [x for tile in pinned if (x := _fitted(tile, problem, device, pins.stages, is_bare))]
    if is_bare and not pins.stages:
        kernels += [x for kernel in kernels if (x := _deepened(kernel, problem, device))]
        shallow = (_fitted(x, problem, device, 2, is_bare) for x in pinned if needs_l1(problem, *x[:2]))
        kernels += [x for x in shallow if x and x not in kernels]
    if not kernels:
        raise ValueError(
            f"params: {pins.stages} stages of the mma kernel's tile don't fit the "
            f"{device.shared_bytes:,} bytes of shared memory of {device.name}"
        )
    return kernels


def _tiles(problem: Problem, is_bare: bool) -> list[Tile]:
    is_wide, most = problem.a.dtype.itemsize > 2, _largest_warp_tile(problem, is_bare)
    tiles: tuple[Tile, ...] = _WIDE_TILES if is_wide or problem.precision else _TILES
    if problem.operator.terms:
        tiles = _WIDE_OPERATOR_TILES if is_wide else _OPERATOR_TILES
    found = [x for x in tiles + _NARROW_TILES * is_bare if x.warp_m * x.warp_n <= most]
    if is_bare and problem.k >= (_EIGHT_WARP_F64_K if problem.sum_dtype == F64 else _EIGHT_WARP_K):
        found += [x for x in _EIGHT_WARP_TILES if all(x[:2] != y[:2] for y in found)]
    if problem.a.storage and problem.b.storage:  # a narrower tile would decode both at once, and spill
        found = [x for x in found if x.block_n > 64]
    if problem.batch_invariant and problem.a.dtype != F64:  # a shorter tile has no step of 64 bytes
        found = [x for x in found if x.block_m >= 32]
    return found


def _largest_warp_tile(problem: Problem, is_bare: bool) -> int:
    """Return how many elements a warp has registers for, beside those of its copies and users' functions."""
    if terms := problem.operator.terms:
        words = len(terms.pairs) * problem.sum_dtype.itemsize // 4
        is_light = words <= 2 and problem.a.dtype.itemsize == 2 and problem.k % 64 == 0
        return 32 * (64 if is_light and _divides(_OPERATOR_TILES[0], problem) else 32 if words < 4 else 16)
    if is_bare and (_copied_bytes(problem) < VECTOR_BYTES or problem.operator.takes_complex):
        return 32 * 32
    if problem.a.storage or problem.b.storage or not all(_is_light(x) for x in problem.transforms if x):
        return 32 * (32 if problem.sum_dtype.itemsize > 4 else 64)
    return 64 * 64


def _fitted(tile: Tile, problem: Problem, device: Device, stages: int | None, is_bare: bool) -> Mma | None:
    """The warps on an SM come first, then long steps of K, and then the number of stages."""
    dtype, lines = problem.a.dtype, tile.block_m + tile.block_n
    step_bytes = [128] if dtype.itemsize >= 8 or min(tile[:2]) < 32 else [128, 64]
    useful = 4  # stages. A short K has a use for only those that it fills.
    if is_bare and problem.k * dtype.itemsize <= SHORT_K_BYTES:
        step_bytes, useful = step_bytes[-1:] if problem.k * dtype.itemsize <= 64 else step_bytes, 2
    is_gathered = problem.a.indexing or problem.b.indexing
    if tile == Tile(128, 128, 64, 64) and (is_gathered or not _divides(tile, problem)):
        step_bytes = [64]  # the masks of a longer step's copies would spill
    if problem.batch_invariant:  # the last step is taken first, so a step's length decides the order
        step_bytes = step_bytes[-1:]
    if problem.operator.terms and problem.k * dtype.itemsize % 128:  # a longer step's masks would spill
        step_bytes = step_bytes[-1:]
    warps = _resident_warps(tile, problem) if is_bare else _FEWEST_WARPS
    for blocks in range(32 * warps // tile.threads, 0, -1):
        room = device.shared_bytes_per_multiprocessor // blocks - RESERVED_SHARED_BYTES
        for step in step_bytes if blocks * tile.threads <= 32 * _FEWEST_WARPS else step_bytes[:1]:
            most = room // (lines * step)
            if most >= (stages or min(3, useful)):
                count = stages or min(most, _enough_stages(tile, problem, step), useful)
                return _kernel(tile, problem, device, step // dtype.itemsize, count, blocks)
    return None


def _deepened(kernel: Mma, problem: Problem, device: Device) -> Mma | None:
    """Return the kernel with more stages, which suits a product with too few blocks to fill the SMs."""
    blocks = min(kernel.blocks_per_multiprocessor, 2)
    room = device.shared_bytes_per_multiprocessor // blocks - RESERVED_SHARED_BYTES
    stage_bytes = (kernel.block_m + kernel.block_n) * kernel.block_k * problem.a.dtype.itemsize
    stages = min(room // stage_bytes, _MOST_STAGES)
    is_useful = stages > kernel.stages and problem.k > 8 * kernel.block_k
    is_useful &= kernel.tile.warp_m * kernel.tile.warp_n <= 32 * 32  # a larger warp's steps are long enough
    return _fitted(kernel.tile, problem, device, stages, is_bare=True) if is_useful else None


def _enough_stages(tile: Tile, problem: Problem, k_tile_bytes: int) -> int:
    if problem.a.storage or problem.b.storage:  # the thread itself waits for codes, whatever the stages
        return 2
    # A warp with many MMAs in a K tile has time enough for its copies to land.
    return 3 if tile.warp_m * tile.warp_n * k_tile_bytes >= 64 * 64 * 128 else 4


def _kernel(tile: Tile, problem: Problem, device: Device, block_k: int, stages: int, blocks: int) -> Mma:
    in_halves = problem.precision == "halves"
    rate = mma_operations_per_us(tile.warp_m, tile.warp_n, problem, device.rates.tiled)
    if terms := problem.operator.terms:
        rate /= sum(map(len, terms.pairs))
        terms = terms.swapped() if problem.swapped else terms
    if in_halves:
        rate /= 1.5
    if (conjugates := conjugates_of(problem.operator)) and problem.swapped:
        conjugates = conjugates[1], conjugates[0]
    mma_k, masks_k = _mma_k(tile, problem, device), terms is not None and problem.k % block_k != 0
    return Mma(
        tile, problem.sum_dtype, block_k, mma_k, stages, blocks, rate, terms, masks_k, in_halves, conjugates
    )


def _copied_bytes(problem: Problem) -> int:
    return min(Side.of(x, 1).copied_bytes for x in (problem.a, problem.b))


def _resident_warps(tile: Tile, problem: Problem) -> int:
    """Return how many warps an SM has registers for."""
    accumulators = (
        tile.warp_m * tile.warp_n * max(problem.sum_dtype.itemsize, 4) * problem.accumulators // 128
    )
    size = _copied_bytes(problem)
    copies = (tile.block_m + tile.block_n) * 128 // (size * tile.threads)
    if size <= NARROWEST_ASYNC_COPY and copies >= _MANY_COPIES:
        return 12 if accumulators <= 32 and max(tile[:2]) < 128 else _FEWEST_WARPS
    return (
        16 if accumulators <= 32 else 12 if accumulators <= 64 and problem.sum_dtype == F64 else _FEWEST_WARPS
    )


def _divides(tile: Tile, problem: Problem) -> bool:
    return problem.m % tile.block_m == problem.n % tile.block_n == 0


def _mma_k(tile: Tile, problem: Problem, device: Device) -> int:
    """Only Hopper has a deeper MMA for F64, whose fragments take twice the registers."""
    if problem.operator.takes_complex:
        return 4
    if problem.a.dtype != F64 or device.architecture != "sm_90" or problem.batch_invariant:
        return 32 // problem.a.dtype.itemsize
    # The largest warps can spare them only with few copies, no masks, and at most one operand transposed.
    is_transposed = problem.a.is_column_major and problem.b.is_column_major
    return (
        8
        if tile.warp_m < 64 or (tile.threads == 256 and _divides(tile, problem) and not is_transposed)
        else 4
    )
