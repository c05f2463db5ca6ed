"""The tensor cores' register layouts, against the formulas of the PTX manual."""

import numpy as np
import pytest
from simulator.harness import assert_fault, run, twins
from support.numbers import integers

from gemmsmith import lang
from gemmsmith.lang import BF16, F16, F32, U16, U32, KernelError, Registers, when


def product(a, b, c):
    """Each warp does two mmas on matrices of its own."""
    warp, lane = lang.warp_index(), lang.thread_index() % 32
    group, pair = lane // 4, lane % 4 * 2
    a_at = [warp * 256 + (group + i % 2 * 8) * 16 + pair + i // 2 * 8 for i in range(4)]
    b_at = [warp * 128 + (pair + i * 8) * 8 + group for i in range(2)]
    c_at = [warp * 128 + (group + i // 2 * 8) * 8 + pair + i % 2 for i in range(4)]
    a_pairs = [lang.pack_pair(a[at], a[at + 1]) for at in a_at]
    b_pairs = [lang.pack_pair(b[at], b[at + 8]) for at in b_at]
    acc = Registers.filled(4, 1.0)
    lang.mma(acc, a_pairs, b_pairs, a.dtype)
    with when(warp == 1):
        lang.mma(acc, a_pairs, b_pairs, a.dtype)
    for at, value in zip(c_at, acc, strict=True):
        c[at] = value


def operands(dtype):
    return (
        integers((3, 16, 16), dtype, seed=1),
        integers((3, 16, 8), dtype, seed=2),
        np.zeros((3, 16, 8), F32),
    )


@twins
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_mma_adds_each_warps_product(run, dtype):
    a, b, c = operands(dtype)
    run(product, threads=96, a=a, b=b, c=c)
    np.testing.assert_array_equal(c, 1 + a.astype(F32) @ b.astype(F32) * np.array([1, 2, 1])[:, None, None])


def test_mma_counts_its_flops_and_takes_whole_warps():
    a, b, c = operands(F16)
    assert run(product, threads=96, a=a, b=b, c=c).mma_flops == 4 * 2 * 16 * 8 * 16
    assert_fault(lambda: run(product, threads=48, a=a, b=b, c=c), "the last has 16", "lang.mma(")

    def half_a_warp():
        with when(lang.thread_index() < 16):
            lang.mma(Registers.filled(4, 0.0), [0] * 4, [0] * 2, F16)

    assert_fault(lambda: run(half_a_warp), "the rest of the warp", "lang.mma(")


def fragments(x, out, *, transposed=False, pitch=8):
    thread, tile = lang.thread_index(), lang.shared(64 * pitch, U16)
    tile.store_vector(thread * pitch, list(x.load_vector(thread * 8, 8)))
    lang.sync_block()
    out.store_vector(
        thread * 4, list(lang.load_matrices(tile + (thread ^ 33) * pitch, transposed=transposed))
    )


@twins
@pytest.mark.parametrize("transposed", [False, True])
def test_load_matrices_deals_pairs_to_lanes(run, transposed):
    x, out = np.arange(512, dtype=U16), np.zeros((2, 32, 4), U32)
    run(lambda x, out: fragments(x, out, transposed=transposed), threads=64, x=x, out=out)
    matrices = x.reshape(64, 8)[np.arange(64) ^ 33].reshape(2, 4, 8, 8)
    warp, lane, i, half = np.indices((2, 32, 4, 2))
    row, column = lane // 4, lane % 4 * 2 + half
    expected = matrices[warp, i, column, row] if transposed else matrices[warp, i, row, column]
    np.testing.assert_array_equal(out.view(U16).reshape(expected.shape), expected)


@pytest.mark.parametrize(("pitch", "ways"), [(8, 1), (32, 4), (64, 8), (72, 1)])
def test_each_loaded_matrix_is_one_turn_at_the_banks(pitch, ways):
    x, out = np.zeros(512, U16), np.zeros(256, U32)
    record = run(lambda x, out: fragments(x, out, pitch=pitch), threads=64, x=x, out=out)
    assert (record.shared_requests, record.bank_conflicts) == (4, 4 * 4 * (ways - 1))


@twins
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_pairs_move_bits_unchanged(run, dtype):
    def swap(words, halves):
        thread = lang.thread_index()
        low, high = lang.unpack_pair(words[thread], dtype)
        halves.store_vector(2 * thread, [low, high])
        words[thread] = lang.pack_pair(high, low)

    bits = np.random.default_rng(0).integers(0, 2**16, (32, 2), dtype=U16)
    bits[0] = 0x7D01, 0xFF81  # a signalling NaN of each type
    words, halves = bits.copy().view(U32), np.zeros((32, 2), dtype)
    run(swap, words=words, halves=halves)
    np.testing.assert_array_equal(halves.view(U16), bits)
    np.testing.assert_array_equal(words.view(U16), bits[:, ::-1])


@twins
@pytest.mark.parametrize("columns", [8, 24, 256])
def test_wgmma_keeps_f16_sums_in_pairs(run, columns):
    def kernel(rows, c):
        # A's 64 rows and then B's columns, as 8 x 8 matrices.
        thread, tile = lang.thread_index(), lang.shared((64 + columns) * 16, F16, align=128)
        for chunk in lang.loop(thread, (64 + columns) * 2, 128):
            at = chunk // 16 * 128 + chunk % 2 * 64 + chunk // 2 % 8 * 8
            tile.store_vector(at, list(rows.load_vector(chunk * 8, 8)))
        lang.fence_async_proxy()
        lang.sync_block()
        a, b = (lang.matrix_descriptor(tile + at, leading=128, stride=256, swizzle=0) for at in (0, 1024))
        acc = Registers.filled(columns // 4, 0x3C00_3C00, U32)
        lang.wgmma_fence()
        lang.wgmma(acc, a, b, F16, accumulate=False)
        lang.wgmma(acc, a, b, F16)
        lang.wgmma_commit()
        lang.wgmma_wait(0, acc)
        for i, word in enumerate(acc):
            row, column = thread // 32 * 16 + thread % 32 // 4 + i % 2 * 8, i // 2 * 8 + thread % 4 * 2
            c.store_vector(row * columns + column, lang.unpack_pair(word, F16))

    rows, c = integers((64 + columns, 16), F16), np.zeros((64, columns), F16)
    run(kernel, threads=128, rows=rows, c=c)
    np.testing.assert_array_equal(c, 2 * rows[:64].astype(F32) @ rows[64:].astype(F32).T)


MISTAKES = {
    "not 4 by 4 of float16": lambda: lang.mma(Registers.filled(4, 0.0), [0] * 4, [0] * 4, F16),
    "not bfloat16 into 2": lambda: lang.wgmma(Registers.filled(2, 0, U32), 0, 0, BF16),
    "not float16 into 128": lambda: lang.wgmma(Registers.filled(128, 0, U32), 0, 0, F16),
    "U32 registers, not uint16": lambda: lang.wgmma_wait(0, Registers.filled(4, 0, U16)),
    "round_pair": lambda: lang.pack_pair(lang.lift(1.0), lang.lift(1.0)),
    "not float32": lambda: lang.unpack_pair(lang.lift(1, U32), F32),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_shape_or_type_is_refused(message):
    with pytest.raises(KernelError, match=message):
        run(MISTAKES[message])
