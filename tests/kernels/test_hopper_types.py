"""The Hopper kernels on 8-bit numbers, tf32, split float32, and float16 sums."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from support.layouts import AWKWARD, Layout
from support.numbers import BF16, F16, F32, assert_equal, integers
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.core.problem import Matrix
from gemmsmith.kernels.copies import transpose
from gemmsmith.kernels.wgmma import Types
from gemmsmith.lang import E4M3, E5M2, I8, I32, U8, to_cuda
from gemmsmith.planner.menu import TileConfig, menu_for

ROWS, COLUMNS = Layout(grain=16, gap=16), Layout(column_major=True, grain=16, gap=16)
PERSISTENT, SPLIT_K = TileConfig("persistent", 64, 64), TileConfig("split_k", 64, 16, split=2)
both_kernels = cases("design", {"persistent": PERSISTENT, "split_k": SPLIT_K})


class Kind(NamedTuple):
    types: Types
    out: np.dtype
    precision: str | None = None

    @property
    def dtypes(self):
        return (F32, F32) if self.precision else self.types[:2]

    @property
    def keywords(self):
        return {"precision": self.precision, "acc_dtype": F16 if self.types.sum_dtype == F16 else None}


def scaled(a_rows, b_rows):
    return Kind(Types(E4M3, E4M3, scale_rows=(a_rows, b_rows)), BF16)


KINDS = {
    "int8": Kind(Types(I8, I8, I32), I32),
    "uint8_int8": Kind(Types(U8, I8, I32), F32),
    "tf32": Kind(Types(F32, F32), F32, "tf32"),
    "e4m3": Kind(Types(E4M3, E4M3), BF16),
    "e5m2_e4m3": Kind(Types(E5M2, E4M3), F32),
    "scaled": scaled(1, 128),
    "scaled_by_rows": scaled(1, 1),
    "split": Kind(Types(F16, F16, in_halves=True), F32, "split"),
    "short_sums": Kind(Types(F16, F16, F16), F16),
}
VARIATIONS = ("uint8_int8", "e5m2_e4m3", "scaled_by_rows")  # of the kinds before them


def pins(design, swap=False):
    return gs.Params(**{name: x for name, x in design._asdict().items() if name != "blocks"}, swap=swap)


def scales_for(size, k, rows, seed):
    """Powers of two, and what they multiply each element by."""
    shape = -(-size // rows), -(-k // 128)
    scales = (2.0 ** integers(shape, F32, seed)).astype(F32)
    return scales, scales.repeat(rows, 0).repeat(128, 1)[:size, :k]


def prepare(target, kind, shape, layouts=(ROWS, COLUMNS), out_layout=ROWS, batch=()):
    """The arguments of a product of small integers, and its result."""
    (m, n, k), keywords = shape, kind.keywords
    a, b = integers((*batch, m, k), F32, 1), integers((k, n), F32, 2)
    a = abs(a) * 100 if kind.types.a == U8 else a
    inputs = [target.input(x.astype(t), y) for x, t, y in zip((a, b), kind.dtypes, layouts, strict=True)]
    if rows := kind.types.scale_rows[0]:
        scales, spread = scales_for(m, k, rows, 3)
        a, keywords["scale_a"] = a * spread, target.input(scales, layouts[0])
    if rows := kind.types.scale_rows[1]:
        scales, spread = scales_for(n, k, rows, 4)
        b, keywords["scale_b"] = b * spread.T, target.input(scales.T, AWKWARD["steps"])
    keywords["out"] = target.updated(np.full((*batch, m, n), 77, kind.out), out_layout)
    return inputs, keywords, a @ b


def check(target, kind, shape, params, *layouts, **more):
    inputs, keywords, expected = prepare(target, kind, shape, *layouts, **more)
    target.check(gs.matmul(*inputs, params=params, **keywords), expected)
    target.guarded.pop()


def is_valid(kind, design, swap):
    of_cols = kind.types.scale_rows[0 if swap else 1]
    is_large = design.block_n >= 128
    return not (of_cols == 1 and is_large) and not (
        design.kernel == "stream_k" and kind.types.sum_dtype == F16
    )


def designs(first_tier):
    for name, kind in KINDS.items():
        valid = [x for x in menu_for(kind.types) if is_valid(kind, x, x.kernel == "split_k")]
        valid = list(
            {x._replace(split=min(x.split, 2)): x for x in valid}.values()
        )  # each tile's widest split
        for turn, design in enumerate(valid[::4] if name in VARIATIONS else valid):
            marks = [] if turn == 0 and name in first_tier else [pytest.mark.exhaustive]
            yield pytest.param(kind, design, id=f"{name}-{'_'.join(map(str, design))}", marks=marks)


@pytest.mark.parametrize(("kind", "design"), list(designs(first_tier=("int8", "scaled", "split"))))
def test_each_design_is_exact(target, kind, design):
    target.simulate(multiprocessors=design.cluster)  # so that each block takes several tiles
    swap, depth = design.kernel == "split_k", kind.types.block_k
    height, width = design.block_m * design.cluster_m, design.block_n * design.cluster_n
    sizes = [(height + 9, width - 8 * (not swap), (design.split + 1) * depth - 3)]
    if target.on_gpu:
        sizes += [(19 * height - 7, 17 * width - 8, k) for k in (depth + 8, 35 * depth - 3)]
    for rows, cols, k in sizes:
        check(target, kind, (cols, rows, k) if swap else (rows, cols, k), pins(design, swap))


@both_kernels
@cases("kind", KINDS)
def test_ragged_batches_in_other_layouts(target, kind, design):
    target.simulate(multiprocessors=2)
    check(target, kind, (36, 68, 139), pins(design), (COLUMNS, ROWS), AWKWARD["odd_pitch"], batch=(2,))


@cases("layout", AWKWARD)
@cases("kind", {name: KINDS[name] for name in ("int8", "tf32", "split")})
def test_operands_that_need_packing(target, kind, layout):
    check(target, kind, (20, 9, 77), pins(SPLIT_K), (layout, layout))


@cases("kind", {name: KINDS[name] for name in ("int8", "tf32")})
def test_a_transposed_operand_is_packed_through_shared_memory(target, kind):
    inputs, keywords, expected = prepare(target, kind, (8, 144, 133), (ROWS, ROWS))
    keywords |= {"params": gs.Params(kernel="split_k")}
    assert gs.explain(*inputs, **keywords).steps[0].startswith("pack_transposed")
    target.check(gs.matmul(*inputs, **keywords), expected)


@cases("swap", {"straight": False, "swapped": True})
@cases("rows", {"a": (1, 0), "b": (0, 128), "blocks": (128, 128), "a_blocks": (128, 1)})
def test_scales_follow_tiles_at_the_edges(target, rows, swap):
    check(target, scaled(*rows), (140, 150, 130), pins(TileConfig("persistent", 128, 64), swap))


@cases("kind", KINDS)
def test_trimmed_tiles(target, kind):
    check(target, kind, (150, 20, 300), pins(TileConfig("split_k", 56, 16, split=2)))


def test_block_scales_follow_a_split_k(target):
    ones, steps = np.ones((256, 512), E4M3), np.tile(F32.type([1, 2, 4, 8]), (256, 1))
    scales = {"scale_a": target.input(steps), "scale_b": target.input(steps[:2].T)}
    params = pins(TileConfig("split_k", 128, 128, split=2))
    out = gs.matmul(target.input(ones), target.input(ones.T), out_dtype=F32, params=params, **scales)
    target.check(out, np.full((256, 256), 10880))


def multiply(target, a, b, design, **keywords):
    return target.result(gs.matmul(target.input(a), target.input(b), params=pins(design), **keywords))


@both_kernels
def test_small_fp8_products_count_beside_a_large_one(target, design):
    a, b = np.ones((8, 4096), E4M3), np.ones((4096, 8), E4M3)
    a[:, :128], a[:, 0], b[0] = 0, 448, 448
    assert_equal(multiply(target, a, b, design, out_dtype=F32), np.full((8, 8), 448**2 + 4096 - 128))


@both_kernels
def test_an_epilogue_sees_the_whole_integer_sum(target, design):
    a, b = np.full((8, 600), 255, U8), np.full((600, 8), 251, U8)
    a[:, 0] = 254
    got = multiply(target, a, b, design, out_dtype=F16, epilogue=lambda acc: acc - 600 * 255 * 251)
    assert_equal(got, np.full((8, 8), -251))


def test_tf32_rounds_to_nearest(target):
    b = np.full((8, 8), 1 + 2.0**-11 + 2.0**-20, F32)
    got = multiply(target, np.eye(8, dtype=F32), b, SPLIT_K, precision="tf32")
    assert_equal(got, np.full((8, 8), 1 + 2.0**-10))


def test_float16_sums_are_float16(target):
    a = np.zeros((8, 128), F16)
    a[:, 0], a[:, 64] = 2048, 0.5
    got = multiply(target, a, np.ones((128, 8), F16), PERSISTENT, acc_dtype=F16, out_dtype=F32)
    assert_equal(got, np.full((8, 8), 2048))


def test_nan_and_infinity_come_out_as_in_numpy(target):
    x = F32.type([np.inf, -np.inf, np.nan, 0, 1, -1.001, 2.0**-120, -3])
    got = multiply(target, x[:, None], x[None], SPLIT_K, precision="tf32")
    with np.errstate(invalid="ignore"):
        expected = np.outer(x, x)
    assert_equal(*(np.where(np.isfinite(y), 0, y) for y in (got, expected)))


@cases(
    ("name", "design", "message"),
    {
        "integer_columns": ("int8", TileConfig("split_k", 64, 40), "8, 24 or a multiple of 16"),
        "registers": ("e4m3", TileConfig("persistent", 192, 192), "more registers"),
        "slabs": ("split", TileConfig("persistent", 256, 64), "192 or less, not 256"),
    },
)
def test_a_tile_that_a_type_rules_out_is_refused(name, design, message):
    inputs, keywords, _ = prepare(Target(), KINDS[name], (256, 256, 256))
    with pytest.raises(ValueError, match=message):
        gs.explain(*inputs, params=pins(design), device=H200, **keywords)


@cases("kind", {name: kind for name, kind in KINDS.items() if name != "split"})
def test_the_planner_splits_k_for_a_few_rows(kind):
    a, b = np.empty((16, 8192), kind.dtypes[0]), np.empty((2048, 8192), kind.dtypes[1]).T
    params = gs.explain(a, b, device=H200, **kind.keywords).params
    assert (params.kernel, params.swap) == ("split_k", True)
    assert params.split > 1


def complaints(source):
    pytest.importorskip("cuda.bindings.nvrtc")
    from gemmsmith.backends.cuda.compiler import compile_source

    log = compile_source(source, "sm_90").log
    assert "bytes spill stores" in log, "the log would show no spill"
    return re.findall(r"\b[1-9]\d* bytes (?:spill|stack frame)|Performance Loss|serializ|ignored", log)


@pytest.mark.parametrize(("kind", "design"), list(designs(first_tier=("scaled",))))
def test_each_design_compiles_cleanly(kind, design):
    inputs, keywords, _ = prepare(Target(), kind, (256, 256, 256))
    params = pins(design, swap=design.kernel == "split_k")
    assert not complaints(gs.explain(*inputs, params=params, device=H200, **keywords).source)


@pytest.mark.exhaustive
@cases("name", {name: name for name in ("int8", "tf32", "e4m3")})
def test_a_wide_tile_compiles_cleanly_with_a_residual(name):
    inputs, keywords, _ = prepare(Target(), KINDS[name], (256, 256, 256))
    bias, residual = np.ones(256, F32), np.ones((256, 256), KINDS[name].out)
    keywords |= {"params": pins(TileConfig("persistent", 128, 192)), "device": H200}
    explained = gs.explain(*inputs, epilogue=lambda acc: gs.relu(acc + bias) + residual, **keywords)
    assert not complaints(explained.source)


@pytest.mark.exhaustive
def test_the_packing_kernels_compile_cleanly():
    def matrix(dtype, strides=(0, 256, 1)):
        return Matrix(0, dtype, (1, 256, 256), strides)

    launches = [transpose.launch(matrix(x, (0, 1, 256)), matrix(x)) for x in (I8, F32)]
    assert [complaints(to_cuda(x.program)) for x in launches] == [[]] * 2
