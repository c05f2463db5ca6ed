"""Every number type on the tensor cores, against the layouts of the PTX manual."""

import numpy as np
import pytest
from simulator.harness import Mapped, assert_fault, run, triplets, twins

from gemmsmith import lang
from gemmsmith.lang import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, U32, U64, KernelError, Registers


def numbers(shape, dtype, seed):
    """Whole numbers: any of an integer type's, or small ones."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-4, 4)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def expected(a, b, start):
    total = start + a.astype(F64) @ b.astype(F64).T
    return total.astype(np.int64).astype(I32) if a.dtype.kind in "iu" else total


def store_sums(c, sums, columns):
    thread = lang.thread_index()
    for i, value in enumerate(sums):
        row = thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8
        c[row * columns + i // 4 * 8 + thread % 4 * 2 + i % 2] = value


def warp_product(run, a, b, sums, start):
    """start + a[16, K] @ b[8, K].T, by one instruction."""
    a_dtype, b_dtype, unit = a.dtype, b.dtype, F64 if a.dtype == F64 else U32
    width = a.view(unit).shape[1]

    def kernel(a, b, c):
        group, place = lang.thread_index() // 4, lang.thread_index() % 4
        left = [a[(group + i % 2 * 8) * width + place + i // 2 * 4] for i in range(width // 2)]
        right = [b[group * width + place + i * 4] for i in range(width // 4)]
        first = lang.lift(start, sums)
        acc = Registers.filled(2, lang.pack_pair(first, first)) if sums == F16 else Registers.filled(4, first)
        if unit == F64:
            lang.mma_f64(acc, left, right)
        else:
            lang.mma(acc, left, right, a_dtype, b_dtype=b_dtype)
        store_sums(c, [x for word in acc for x in lang.unpack_pair(word, F16)] if sums == F16 else acc, 8)

    c = np.zeros((16, 8), sums)
    run(kernel, a=a.view(unit), b=b.view(unit), c=c)
    return c


def warpgroup_product(run, a, b, sums, start=0, *, add_boxes=False, tf32=False):
    """start + a[64, K] @ b[N, K].T, in boxes of 128 bytes. Each box's sum may be added in F32."""
    (columns, depth), step = b.shape, 128 // a.itemsize

    def kernel(a, b, c):
        tiles = [lang.shared(rows * 128, align=1024) for rows in (64, columns)]
        full, is_first = lang.shared(1, U64), lang.thread_index() == 0
        with lang.when(is_first):
            lang.barrier_init(full, 1)
            lang.fence_barrier_init()
        left, right = (lang.matrix_descriptor(x, leading=16, stride=1024, swizzle=128) for x in tiles)
        acc, total = (Registers.filled(columns // 2, start, sums) for _ in range(2))
        for turn in lang.loop(0, depth // step):
            lang.sync_block()
            with lang.when(is_first):
                lang.barrier_arrive_expect(full, (64 + columns) * 128)
                for tile, source in zip(tiles, (a, b), strict=True):
                    lang.tma_load(tile, source, [0, turn * step], full)
            lang.barrier_wait(full, turn % 2)
            lang.wgmma_fence()
            for i in range(0, 8, 2):
                keeps = i > 0 or not add_boxes
                lang.wgmma(acc, left + i, right + i, a.dtype, b_dtype=b.dtype, accumulate=keeps)
            lang.wgmma_commit()
            lang.wgmma_wait(0, acc)
            for i in range(len(acc) if add_boxes else 0):
                total[i] = total[i] + acc[i]
        store_sums(c, total if add_boxes else acc, columns)

    c = np.zeros((64, columns), sums)
    run(kernel, threads=128, a=Mapped(a, (64, step), 128, tf32), b=Mapped(b, (columns, step), 128, tf32), c=c)
    return c


INTEGERS = [(a, b, I32, 2**31 - 9) for a in (I8, U8) for b in (I8, U8)]  # from there, sums wrap
FP8 = [(a, b, F32, 3) for a in (E4M3, E5M2) for b in (E4M3, E5M2)]
FORM = ("a_dtype", "b_dtype", "sums", "start")


@twins
@pytest.mark.parametrize(FORM, [(F32, F32, F32, 3), (F16, F16, F16, 3), *INTEGERS], ids=str)
def test_mma_in_each_type(run, a_dtype, b_dtype, sums, start):
    depth = 32 // a_dtype.itemsize
    a, b = numbers((16, depth), a_dtype, 0), numbers((8, depth), b_dtype, 1)
    np.testing.assert_array_equal(warp_product(run, a, b, sums, start), expected(a, b, start))


@triplets
@pytest.mark.parametrize("depth", [4, 8, 16])
def test_mma_f64_at_each_depth(run, depth):
    a, b = numbers((16, depth), F64, 0) + 2**-40, numbers((8, depth), F64, 1)
    np.testing.assert_array_equal(warp_product(run, a, b, F64, 3), expected(a, b, 3))


@twins
@pytest.mark.parametrize(FORM, [(F32, F32, F32, 3), *FP8, *INTEGERS], ids=str)
def test_wgmma_in_each_type(run, a_dtype, b_dtype, sums, start):
    depth = 256 // a_dtype.itemsize
    a, b = numbers((64, depth), a_dtype, 0), numbers((24, depth), b_dtype, 1)
    np.testing.assert_array_equal(warpgroup_product(run, a, b, sums, start), expected(a, b, start))


@twins
def test_the_tensor_cores_cut_to_tf32_and_a_tensor_map_rounds(run):
    a, b = np.zeros((64, 32), F32), np.eye(8, 32, dtype=F32)
    a[:, :8] = 1 + np.array([1, 2, 3, 4, 5, 6, 7, 10]) * 2.0**-12
    cut, nearest = (1 + np.array(x) * 2.0**-10 for x in ([0, 0, 0, 1, 1, 1, 1, 2], [0, 0, 1, 1, 1, 2, 2, 2]))
    assert (warp_product(run, a[:16, :8].copy(), b[:, :8].copy(), F32, 0) == cut).all()
    assert (warpgroup_product(run, a, b, F32) == cut).all()
    assert (warpgroup_product(run, a, b, F32, tf32=True) == nearest).all()


@twins
def test_small_fp8_products_beside_a_large_one_count_only_if_added_in_f32(run):
    a, b = np.ones((64, 4096), E4M3), np.ones((8, 4096), E4M3)
    a[:, 0] = b[:, 0] = 256
    assert (warpgroup_product(run, a, b, F32) == 2**16).all()
    assert (warpgroup_product(run, a, b, F32, add_boxes=True) == 2**16 + 4096 - 128).all()


def test_a_tf32_map_only_loads_and_only_float32():
    def store(x):
        lang.tma_store(x, [0, 0], lang.shared(128, align=128))

    floats, words = (Mapped(np.zeros((8, 4), dtype), (8, 4), 0, True) for dtype in (F32, U32))
    assert_fault(lambda: run(store, x=floats), "which is for loads", "tma_store")
    assert_fault(lambda: run(store, x=words), "only float32")


def zeros(count, dtype):
    return Registers.filled(count, 0, dtype)


MISTAKES = {
    "float32 only K-major": lambda: lang.wgmma(zeros(4, F32), 0, 0, F32, b_k_major=False),
    "int8 only K-major": lambda: lang.wgmma(zeros(4, I32), 0, 0, I8, a_k_major=False),
    "not int8 into 20 int32": lambda: lang.wgmma(zeros(20, I32), 0, 0, I8),
    "not int8 into 4 float32": lambda: lang.wgmma(zeros(4, F32), 0, 0, I8),
    "not float16 and bfloat16 into": lambda: lang.wgmma(zeros(4, F32), 0, 0, F16, b_dtype=BF16),
    "not 4 by 2 of float8_e4m3fn": lambda: lang.mma(zeros(4, F32), [0] * 4, [0] * 2, E4M3),
    "of bfloat16 into 2 uint32": lambda: lang.mma(zeros(2, U32), [0] * 4, [0] * 2, BF16),
    "not 6 by 3": lambda: lang.mma_f64(zeros(4, F64), [0] * 6, [0] * 3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_form_that_the_hardware_lacks_is_refused(message):
    with pytest.raises(KernelError, match=message):
        run(MISTAKES[message])
