"""The kernel that uses `mma.sync`, on the tensor cores of sm_80 and later."""

from __future__ import annotations

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.sm80.accumulators import Tile
from gemmsmith.kernels.sm80.mma import Mma
from gemmsmith.kernels.sm80.transforms import LONG, instructions
from gemmsmith.lang import BF16, F16, F32, F64, I8, U8, DType
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.costs import packing
from gemmsmith.planner.costs.tiled import mma_operations_per_us
from gemmsmith.planner.families import tiled
from gemmsmith.planner.families.gathering import gathers
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches

KERNELS: tuple[str, ...] = ("mma",)

_FAST_F64 = "sm_80", "sm_90", "sm_100"  # the GPUs whose tensor cores speed up float64
_SMALL_TILES = Tile(64, 64, 32, 32), Tile(32, 128, 32, 32), Tile(16, 128, 16, 32)
_TILES = Tile(128, 256, 64, 64), Tile(128, 128, 64, 64), Tile(64, 128, 32, 64), *_SMALL_TILES
# F64's sums, and the rounding of F32 to tf32, take registers that a warp of 64 x 64 doesn't leave.
_WIDE_TILES = Tile(128, 128, 64, 32), Tile(128, 64, 64, 32), *_SMALL_TILES
_OPERATOR_TILES = Tile(128, 128, 64, 32), Tile(128, 64, 32, 32), *_SMALL_TILES, Tile(32, 64, 16, 32)


def architecture_refusal(device: Device) -> str | None:
    architecture = device.architecture
    if not architecture.startswith("sm_") or int(architecture.removeprefix("sm_")) < 80:
        return f"needs an NVIDIA GPU of sm_80 or later, and {device.name} is {architecture}"
    return None


def refusal(problem: Problem, device: Device) -> str | None:
    architecture, dtype = device.architecture, _multiplied_as(problem, problem.a.dtype)
    if reason := architecture_refusal(device):
        return reason
    if problem.operator is not PLUS_TIMES and not problem.operator.terms:
        return "takes no operator but a gs.MmaOperator"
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
    """Whether each coded operand is one matrix, gives runs of 16 bytes, and has no transform."""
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
    """Whether it makes do with the few registers that the largest warps leave."""
    is_bare = not (transform.operands or transform.knows_position)
    return is_bare and transform.out.dtype != F64 and instructions(transform.expression) <= 4


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    operands = []
    for name, x in (("a", problem.a), ("b", problem.b.transposed())):
        dtype = _read_as(problem, x.dtype, device)
        operands.append(x if x.indexing else launches.readable(x, name, dtype=dtype, by_rows=_by_rows(dtype)))
    packed = problem.with_matrices(operands[0], [operands[1].transposed(), *problem.more_bs])
    return tiled.add("mma", menu, launches, packed, device, pins)


def _multiplied_as(problem: Problem, dtype: DType) -> DType:
    return F64 if problem.sum_dtype == F64 else F16 if is_fp8(dtype) else dtype


def _read_as(problem: Problem, dtype: DType, device: Device) -> DType:
    """Hopper's deeper MMA for F64 has tf32's fragments, so F32 can be widened in registers."""
    return F32 if dtype == F32 and device.architecture == "sm_90" else _multiplied_as(problem, dtype)


def menu(problem: Problem, device: Device, pins: Params) -> list[Mma]:
    tiles: tuple[Tile, ...] = _WIDE_TILES if problem.a.dtype.itemsize > 2 or problem.precision else _TILES
    if problem.a.storage or problem.b.storage or not all(_is_light(x) for x in problem.transforms if x):
        tiles = tuple(
            x for x in tiles if x.warp_m * x.warp_n * max(problem.sum_dtype.itemsize, 4) < 64 * 64 * 4
        )
    if terms := problem.operator.terms:  # its factors take registers too
        words = len(terms.pairs) * problem.sum_dtype.itemsize // 4
        is_light = words <= 2 and problem.a.dtype.itemsize == 2 and problem.k % 64 == 0
        tallest = 64 if is_light and _divides(_OPERATOR_TILES[0], problem) else 32 if words < 4 else 16
        tiles = tuple(x for x in _OPERATOR_TILES if x.warp_m <= tallest)
    if problem.a.storage and problem.b.storage:  # it would decode both at once, and spill
        tiles = tuple(x for x in tiles if x.block_n > 64)
    if problem.batch_invariant and problem.a.dtype != F64:  # it has no step of 64 bytes
        tiles = tuple(x for x in tiles if x.block_m >= 32)
    pinned = [x for x in tiles if pins.block_m in (None, x.block_m) and pins.block_n in (None, x.block_n)]
    if not pinned:
        sizes = ", ".join(f"{x.block_m} x {x.block_n}" for x in tiles)
        raise ValueError(f"params: for this product, the mma kernel's block_m x block_n is one of {sizes}")
    if pins.stages == 1:
        raise ValueError("params: the mma kernel needs 2 stages or more, not 1")
    kernels = [x for tile in pinned if (x := _fitted(tile, problem, device, pins.stages))]
    if not kernels:
        raise ValueError(
            f"params: {pins.stages} stages of the mma kernel's tile don't fit the "
            f"{device.shared_bytes:,} bytes of shared memory of {device.name}"
        )
    return kernels


def _fitted(tile: Tile, problem: Problem, device: Device, stages: int | None) -> Mma | None:
    """Eight warps on an SM come first, then long steps of K, and then the number of stages."""
    dtype, lines = problem.a.dtype, tile.block_m + tile.block_n
    step_bytes = [128] if dtype == F64 or tile.block_m < 32 else [128, 64]
    if tile == Tile(128, 128, 64, 64) and not _divides(tile, problem):
        step_bytes = [64]  # the masks of a longer step's copies would spill
    if problem.batch_invariant:  # the last step is taken first, so a step's length decides the order
        step_bytes = step_bytes[-1:]
    if problem.operator.terms and problem.k * dtype.itemsize % 128:  # a longer step's masks would spill
        step_bytes = step_bytes[-1:]
    for blocks in range(256 // tile.threads, 0, -1):
        room = device.shared_bytes_per_multiprocessor // blocks - RESERVED_SHARED_BYTES
        for step in step_bytes:
            most = room // (lines * step)
            if most >= (stages or 3):
                # A warp with many MMAs to a step has time enough for its copies to land.
                enough = 3 if tile.warp_m * tile.warp_n * step >= 64 * 64 * 128 else 4
                if (
                    problem.a.storage or problem.b.storage
                ):  # the thread itself waits for codes, whatever the stages
                    enough = 2
                count, rate = (
                    stages or min(most, enough),
                    mma_operations_per_us(tile.block_m, tile.block_n, _multiplied_as(problem, dtype), device),
                )
                depths = step // dtype.itemsize, _mma_k(tile, problem, device)
                if terms := problem.operator.terms:
                    rate /= sum(map(len, terms.pairs))
                    terms = terms.swapped() if problem.swapped else terms
                masks_k = terms is not None and problem.k % depths[0] != 0
                if in_halves := problem.precision == "halves":
                    rate /= 1.5
                return Mma(tile, problem.sum_dtype, *depths, count, blocks, rate, terms, masks_k, in_halves)
    return None


def _divides(tile: Tile, problem: Problem) -> bool:
    return problem.m % tile.block_m == problem.n % tile.block_n == 0


def _mma_k(tile: Tile, problem: Problem, device: Device) -> int:
    """Only Hopper has a deeper MMA for F64, whose fragments take twice the registers."""
    if problem.a.dtype != F64 or device.architecture != "sm_90" or problem.batch_invariant:
        return 32 // problem.a.dtype.itemsize
    # The largest warps can spare them only with few copies, no masks, and at most one operand transposed.
    is_transposed = problem.a.is_column_major and problem.b.is_column_major
    return (
        8
        if tile.warp_m < 64 or (tile.threads == 256 and _divides(tile, problem) and not is_transposed)
        else 4
    )
