"""Conversions, views and wrapping, on the values where they are easiest to get wrong."""

from fractions import Fraction

import numpy as np
import pytest
from simulator.harness import run, triplets, twins

from gemmsmith import backends, lang
from gemmsmith.backends.device import MODELS
from gemmsmith.lang import BF16, E4M3, E5M2, F16, F32, F64, I8, I16, I32, I64, U8, U32, KernelError
from gemmsmith.lang.types import NARROW_FLOATS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def mapped(run, function, dtype, *arrays):
    """`function` of the arrays' elements."""

    def kernel(out, **inputs):
        for i in lang.loop(lang.thread_index(), len(arrays[0]), 1024):
            out[i] = function(*(x[i] for x in inputs.values()))

    out = np.zeros(len(arrays[0]), dtype)
    run(kernel, threads=1024, out=out, **{f"x{i}": x for i, x in enumerate(arrays)})
    return out


def assert_same(got, expected):
    """Zeros' signs count, and NaNs' don't."""
    got, expected = got.astype(F64), expected.astype(F64)
    np.testing.assert_array_equal(got, expected)
    assert ((np.signbit(got) == np.signbit(expected)) | np.isnan(got)).all()


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def around_ties(source, dtype):
    """Values of `source` at and beside each tie of `dtype`, and what they round to."""
    values = every_value(dtype)[: np.isfinite(every_value(dtype)).argmin() + 1].astype(F64)
    low, high = values[:-1], values[1:]  # the last of `high` is what an overflow gives
    steps = np.diff(low)
    ties = (low + np.append(steps, steps[-1]) / 2).astype(source)
    even = np.where(np.arange(len(low)) % 2, high, low)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    x = np.append(x, np.array([0, np.finfo(source).max, np.inf, np.nan], source))
    rounded = np.concatenate([low, even, high, [0, high[-1], high[-1], np.nan]])
    return np.append(x, -x), np.append(rounded, -rounded)


@twins
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_value_widens_exactly(run, dtype):
    assert_same(mapped(run, lambda x: x.to(F32), F32, every_value(dtype)), every_value(dtype))


@triplets
@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_once_to_nearest_even(run, source, dtype):
    x, rounded = around_ties(source, dtype)
    assert_same(mapped(run, lambda x: x.to(dtype), dtype, x), rounded)


@triplets
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_round_pair_rounds_each_half(run, dtype):
    x, rounded = around_ties(F32, dtype)
    pairs = mapped(run, lambda low, high: lang.round_pair(low, high, dtype), U32, *x.reshape(-1, 2).T.copy())
    assert_same(pairs.view(dtype), rounded)


@twins
def test_round_tf32_goes_to_nearest_even_and_keeps_nan(run):
    cases = {
        0x3F801000: 0x3F800000, 0x3F801001: 0x3F802000, 0x3F803000: 0x3F804000, 0xBF802FFF: 0xBF802000,
        0x80000001: 0x80000000, 0x7F7FFFFF: 0x7F800000, 0xFF800000: 0xFF800000,
        0x7F800001: 0x7FFFE000, 0xFFFFFFFF: 0x7FFFE000,
    }  # fmt: skip
    got = mapped(run, lambda x: lang.round_tf32(x.view(F32)).view(U32), U32, np.array(list(cases), U32))
    assert got.tolist() == list(cases.values())


@twins
@pytest.mark.parametrize("dtype", [I16, I32, I64], ids=str)
def test_signed_overflow_wraps_when_asked(run, dtype):
    def function(apply, x, y):
        """A compiler that assumed no overflow would fold the comparisons."""
        total = apply("multiply", x, y) ^ apply("subtract", y, x) ^ apply("floor_divide", x, y)
        return total ^ apply("remainder", x, y), apply("add", x, 1) > x, apply("absolute", x) < 0

    def in_kernel(x, y):
        total, grew, negative = function(lang.apply_wrapping, x, y)
        return total ^ grew.to(dtype) ^ negative.to(dtype) << 1

    edges = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -3, -1, 0, 1, 7], dtype)
    x, y = edges.repeat(len(edges)), np.tile(edges, len(edges))
    total, grew, negative = function(lambda name, *x: getattr(np, name)(*x), x, y)
    np.testing.assert_array_equal(mapped(run, in_kernel, dtype, x, y), total ^ grew ^ negative * 2)


def test_a_view_keeps_the_size():
    with pytest.raises(KernelError, match="one size, not int32 and float64"):
        run(lambda: lang.thread_index().view(F64))


@twins
def test_fma_in_float64_rounds_once(run):
    x, y, z = np.random.default_rng(0).standard_normal((3, 256))
    z[:128] = -(x * y)[:128]
    exact = [float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in zip(x, y, z, strict=True)]
    x[:3], y[:3], z[:3], exact[:3] = (np.inf, -0.0, 1e305), 2, (1, -0.0, 0), (np.inf, -0.0, 2e305)
    assert_same(mapped(run, lang.fma, F64, x, y, z), np.array(exact))


@twins
@pytest.mark.parametrize(("dtype", "count"), [(I8, 2), (U8, 4), (E5M2, 8), (E4M3, 16), (F64, 2)], ids=str)
def test_a_vector_keeps_its_order(run, dtype, count):
    def reverse(x):
        at, tile = lang.thread_index() * count, lang.shared(32 * count, dtype)
        tile.store_vector(at, list(x.load_vector(at, count))[::-1])
        lang.sync_block()
        x.store_vector(at, list(tile.load_vector(31 * count - at, count)))

    before = np.random.default_rng(0).integers(0, 256, 32 * count * dtype.itemsize, U8).view(dtype)
    x = before.copy()
    run(reverse, x=x)
    assert x.tobytes() == before[::-1].tobytes()


@triplets
@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8, U8], ids=str)
@pytest.mark.parametrize("source", [F32, F64], ids=str)
def test_saturate_pair_clamps_each_byte(run, source, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(BF16).astype(F32).astype(source)
    pairs = mapped(run, lambda low, high: lang.saturate_pair(low, high, dtype), U32, x, x[::-1].copy())
    low, high, *rest = pairs.view(U8).reshape(-1, 4).T.copy()
    least, most = {E4M3: (-448, 448), E5M2: (-57344, 57344), I8: (-128, 127), U8: (0, 255)}[dtype]
    expected = np.clip(np.nan_to_num(x) if dtype.kind in "iu" else x, least, most).astype(dtype).astype(F32)
    assert_same(low.view(dtype).astype(F32), expected)
    assert_same(high.view(dtype).astype(F32), expected[::-1])
    assert not np.any(rest)


def portable(args):
    """All the casts of narrow floats, and what else every GPU has of these types."""
    data = {x: args.pointer(f"{x.name}_data", x) for x in (F32, F64, U32, I64, *NARROW_FLOATS)}
    for i, dtype in enumerate(NARROW_FLOATS, 1):
        data[F32][i] = lang.round_tf32(data[dtype][0].to(F32))
        data[dtype].store_vector(16, [data[F32][0].to(dtype), data[F64][0].to(dtype), 1.0, data[dtype][1]])
        data[dtype].store_vector(32, list(data[dtype].load_vector(48, 16 // dtype.itemsize))[::-1])
    for i, dtype in enumerate((F16, BF16)):
        data[U32][i] = lang.round_pair(data[F32][8], data[F32][9], dtype)
    for i, dtype in enumerate((E4M3, E5M2, I8, U8), 2):
        data[U32][i] = lang.saturate_pair(data[F32][8], data[F64][9], dtype)
    data[I64].store_vector(0, [lang.fma(data[F64][0], 2.0, data[F64][1]).view(I64), 1])


@pytest.mark.parametrize("architecture", [x for x in MODELS if not backends.is_amd(x)])
def test_each_nvidia_model_compiles_them(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    program = lang.trace(portable, "portable", threads=32)
    assert program.needs == 0
    assert b"gemmsmith_portable" in backends.machine_code(program, architecture)


@twins
def test_an_int32_becomes_a_float64_exactly(run):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 256).astype(I32)
    x[:4] = 0, -1, -(2**31), 2**31 - 1
    assert_same(mapped(run, lambda value: value.to(F64), F64, x), x.astype(F64))
