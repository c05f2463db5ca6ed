"""The manual's table of types is true, and each type works on each kind of GPU."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.layouts import COLUMNS, DENSE, ROWS, strided
from support.numbers import BF16, F16, F32, integers
from support.targets import Target, cases, on, with_specialists_too

import gemmsmith as gs
from gemmsmith.backends.device import MODELS

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
MANUAL = (Path(__file__).parents[2] / "docs/types.md").read_text(encoding="utf-8")
HEADER, _, *LINES = (
    [x.strip() for x in line.split("|")[1:-1]] for line in MANUAL.split("\n\n")[1].splitlines()
)
PORTABLE = gs.Params(kernel="portable")


class Row:
    def __init__(self, operands, keyword, sums, result, error, *kernels):
        self.dtypes = [np.dtype(name) for name in operands.split(", ")]
        self.keywords = dict(re.findall(r'(\w+)="(\w+)"', keyword))
        self.name = "-".join([self.dtypes[0].name, *self.keywords.values()])
        self.sums, self.result = np.dtype(sums), np.dtype(result)
        self.error = error.translate(str.maketrans("·⁰¹²³⁴⁵⁶", "*0123456")).replace("⁻", "**-")
        self.kernels = {
            x: kernel for xs, kernel in zip(HEADER[5:], kernels, strict=True) for x in xs.split(", ")
        }

    def operands(self, m, n, k):
        """Integers fill their type's range, so that the sums wrap."""
        random = np.random.default_rng(k)
        for shape, dtype in ((m, k), self.dtypes[0]), ((k, n), self.dtypes[-1]):
            if dtype.kind in "iu":
                yield random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
            else:
                yield random.standard_normal(shape).astype(dtype)

    def admits(self, got, a, b):
        if self.sums.kind == "i":
            return np.array_equal(got, a.astype(self.sums) @ b.astype(self.sums))
        got, a, b = (x.astype(np.float64).astype(np.longdouble) for x in (got, a, b))
        exact, summing = a @ b, eval(self.error, {"K": len(b)}) * (abs(a) @ abs(b))
        limits = ml_dtypes.finfo(self.result)
        largest = np.maximum(abs(exact) + summing, float(limits.smallest_normal))
        return bool(
            (abs(got - exact) <= 2 ** np.floor(np.log2(largest)) * float(limits.eps) / 2 + summing).all()
        )

    def check(self, target, size, layouts=(ROWS, COLUMNS), params=None):
        a, b = self.operands(*size)
        given = target.input(a, layouts[0]), target.input(b, layouts[1])
        got = target.result(gs.matmul(*given, params=params, **self.keywords))
        assert got.dtype == self.result
        assert self.admits(got, a, b)


ROWS_OF_TABLE = {row.name: row for row in (Row(*line) for line in LINES)}
every_row = cases("row", ROWS_OF_TABLE)


@pytest.mark.exhaustive
@every_row
def test_the_table_names_the_kernel_on_every_gpu(row):
    assert row.kernels.keys() == MODELS.keys()
    shape = (8192 if "split" in row.keywords.values() else 512,) * 2  # it is planned only where it wins
    a, b = np.empty(shape, row.dtypes[0]), np.empty(shape, row.dtypes[-1]).T
    chosen = {name: gs.explain(a, b, device=device, **row.keywords).kernel for name, device in MODELS.items()}
    assert {
        name: re.sub("persistent|ping_pong|split_k|stream_k", "wgmma", x) for name, x in chosen.items()
    } == row.kernels


@every_row
def test_the_bound_rejects_zeros_and_a_dropped_step(row):
    a, b = row.operands(40, 24, 200)
    assert row.admits(gs.matmul(a, b, **row.keywords), a, b)
    assert not row.admits(np.zeros((40, 24), row.result), a, b)
    assert not row.admits(gs.matmul(a[:, 8:], b[8:], **row.keywords), a, b)


@every_row
@on("simulator", "default_simulator", "torch_cpu", "torch_gpu", "cupy_gpu")
def test_by_default(target, row):
    row.check(target, (37, 72, 208))


@with_specialists_too
@every_row
def test_a_k_of_one_and_a_k_that_repeats(target, row):
    row.check(target, (9, 12, 1))
    a, b = (integers(shape, dtype) for shape, dtype in [((9, 1), row.dtypes[0]), ((1, 12), row.dtypes[-1])])
    a, b = np.repeat(a, 5, 1), np.repeat(b, 5, 0)
    got = gs.matmul(target.input(a, strided(1, 0)), target.input(b, strided(0, 1)), **row.keywords)
    target.check(got, a.astype(np.float64) @ b.astype(np.float64))


@every_row
def test_the_portable_kernel_on_ragged_arrays(target, row):
    row.check(target, (19, 67, 45), (DENSE, DENSE), PORTABLE)


@every_row
@on("torch_gpu")
@cases("params", {"default": None, "portable": PORTABLE})
def test_many_tiles_and_long_sums(target, row, params):
    row.check(target, (300, 328, 144), (COLUMNS, ROWS), params)
    row.check(target, (16, 40, 8200), params=params)


@pytest.mark.exhaustive
@every_row
@pytest.mark.parametrize("architecture", sorted(MODELS.keys() - {"sm_90"}))
def test_on_other_gpus(row, architecture):
    with Target() as target, gs.simulate(architecture, multiprocessors=2) as target.simulator:
        row.check(target, (21, 40, 80))


@pytest.mark.exhaustive
@every_row
@pytest.mark.parametrize("architecture", [name for name in MODELS if name.startswith("sm_")])
def test_it_compiles_with_no_spill(row, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    from gemmsmith.backends.cuda.compiler import compile_source

    a, b = np.empty((4096, 4096), row.dtypes[0]), np.empty((4096, 4096), row.dtypes[-1]).T
    log = compile_source(
        gs.explain(a, b, device=MODELS[architecture], **row.keywords).source, architecture
    ).log
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log


@with_specialists_too
@cases("params", {"default": None, "portable": PORTABLE})
def test_fp32_is_not_rounded_unasked(target, params):
    values = np.arange(2116, dtype=F32).reshape(46, 46) + 4096
    target.check(gs.matmul(target.input(np.eye(46, dtype=F32)), target.input(values), params=params), values)


@on("simulator", "default_simulator", "numpy", "torch_gpu")
@cases("params", {"default": None, "portable": PORTABLE})
def test_tf32_rounds_to_nearest(target, params):
    values, rounded = (
        np.tile(F32.type(x), (8, 2)) for x in ([2049.5, 2049, 2051, -2048.5], [2050, 2048, 2052, -2048])
    )
    got = gs.matmul(target.input(np.eye(8, dtype=F32)), target.input(values), precision="tf32", params=params)
    target.check(got, rounded)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("split", [1, 2])
def test_an_epilogue_sees_the_whole_of_an_integer_sum(target, split):
    a, params = target.input(np.full((8, 512), 100, np.int8)), gs.Params(split=split)
    narrow = gs.matmul(a, a.T, out_dtype="int8", epilogue=lambda acc: acc // 100_000 - 7, params=params)
    target.check(narrow, np.full((8, 8), 44), np.int8)
    target.check(
        gs.matmul(a, a.T, epilogue=lambda acc: acc * 0.5, params=params), np.full((8, 8), 2.56e6), "f8"
    )
    wrapped = np.full((8, 8), 5_120_000, np.int32) * np.int32(1000)
    target.check(gs.matmul(a, a.T, epilogue=lambda acc: acc * 1000, params=params), wrapped, np.int32)


@on("simulator", "default_simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize("operands", [F16, F32, np.float64])
def test_floats_saturate_into_integers(target, operands, dtype):
    x = target.input(np.ones((8, 8), operands))
    scales = target.input(F32.type([0.24, -0.24, 1e30, -1e30, np.nan, np.inf, 2.0**60, 0]))
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = np.array([[1, max(-1, least), most, least, 0, most, most, 0]] * 8, dtype)
    target.check(gs.matmul(x, x, out_dtype=dtype, epilogue=lambda acc: acc * scales), expected, dtype)


@on("simulator", "numpy", "torch_gpu")
def test_integers_too_wide_for_the_sums_are_kept_or_refused(target):
    x, c = target.input(np.ones((8, 8), np.int8)), target.input(np.full((8, 8), 2**40))
    target.check(gs.gemm(x, x, c), np.full((8, 8), 2**40 + 8), np.int64)
    with pytest.raises(OverflowError, match=r"out of bounds for int32|too large"):
        gs.gemm(x, x, alpha=2**40 + 1)


SCALES = {  # the shapes of scale_a and scale_b, at 130 x 136 x 300
    "tensor": ((), (1, 1)),
    "vectors": ((130,), (136,)),
    "rows_and_columns": ((130, 1), (1, 136)),
    "groups_and_blocks": ((130, 3), (3, 2)),
    "blocks_and_groups": ((2, 3), (3, 136)),
    "rows_and_blocks": ((130, 1), (3, 2)),
}


def spread(scales, size):
    """From [rows or blocks, blocks of K] to [size, 300]."""
    rows = np.repeat(scales, 1 if len(scales) in (1, size) else 128, 0)[:size]
    return np.repeat(rows, 128, 1)[:, :300] if scales.shape[1] > 1 else rows


@on("simulator", "numpy", "torch_gpu")
@cases("shapes", SCALES)
@pytest.mark.parametrize(
    "params",
    [
        None,
        pytest.param(
            gs.Params(kernel="portable", block_m=64, swap=True, split=2), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["default", "portable"],
)
def test_scales(target, shapes, params):
    a, b = integers((130, 300), E4M3), integers((300, 136), E5M2)
    of_a, of_b = (np.asarray(2 ** integers(shape, F32, seed=3)) for shape in shapes)
    left = a.astype(F32) * spread(of_a.reshape(len(of_a) if of_a.ndim else 1, -1), 130)
    right = b.astype(F32) * spread(np.atleast_2d(of_b).T, 136).T
    scales = {"scale_a": target.input(of_a), "scale_b": target.input(of_b)}
    given = target.input(a), target.input(b, COLUMNS)
    got = gs.gemm(*given, alpha=2, out_dtype=F32, epilogue=lambda acc: acc + 1, params=params, **scales)
    target.check(got, 2 * (left @ right) + 1)


def test_scales_in_linear_and_plan():
    x, weight, bias = np.ones((4, 256), E4M3), np.ones((8, 256), E4M3), np.ones(8, F32)
    scales = np.tile(F32.type([1, 2]), (8, 1))
    assert (gs.linear(x, weight, bias, scale_a=0.5, scale_b=scales) == 193).all()
    run = gs.plan(x, weight.T, bias, epilogue=lambda acc, bias: acc - bias, scale_b=scales.T, out_dtype=F32)
    scales *= 2
    assert (run(x, weight.T, bias) == 767).all()


def test_a_zero_alpha_ignores_the_scales_too():
    c = np.ones((4, 8), F32)
    assert (gs.gemm(*ones(E4M3), c, alpha=0, scale_a=np.full(4, np.nan, F32)) == 1).all()


def ones(dtype):
    return np.ones((4, 256), dtype), np.ones((256, 8), dtype)


MISTAKES = {
    "precision": (F32, {"precision": "high"}, "None, 'split' or 'tf32'"),
    "precision_of_bf16": (BF16, {"precision": "tf32"}, "for float32 operands"),
    "narrower_sums": (BF16, {"acc_dtype": BF16}, "summed in float32, not bfloat16"),
    "both": (F32, {"precision": "tf32", "acc_dtype": "float64"}, "summed in float32, not float64"),
    "scales_of_fp16": (F16, {"scale_a": 2.0}, "for fp8"),
    "scale_shape": (E4M3, {"scale_a": np.ones((4, 3), F32)}, r"scale_a has shape \(4, 3\).*\(4, 2\)"),
    "scale_length": (E4M3, {"scale_b": np.ones(2, F32)}, "needs 1 or 8"),
    "scale_dtype": (E4M3, {"scale_b": np.ones((2, 1))}, "must be float32"),
    "keyword": (F32, {"accumulate": F32}, "no keyword 'accumulate'"),
    "kernel": (np.int64, {"params": gs.Params(kernel="persistent")}, "persistent kernel"),
    "tile": (F32, {"params": gs.Params(kernel="portable", block_m=48)}, "one of 128 x 128"),
}


@cases(("dtype", "keywords", "reason"), MISTAKES)
def test_mistakes_name_their_cause(dtype, keywords, reason):
    with pytest.raises((TypeError, ValueError), match=reason), gs.simulate() as simulator:
        gs.matmul(*ones(dtype), **keywords)
    assert not simulator.launches
