"""Byte permutes, transposed stores, prefetches, and barriers that some threads don't wait at."""

import numpy as np
import pytest
from simulator.harness import Mapped, assert_fault, run, twins

from gemmsmith import lang
from gemmsmith.lang import F32, I32, U8, U16, U32, when


def permutes(words, out):
    thread = lang.thread_index()
    x, y, selector = (words[3 * thread + i] for i in range(3))
    lang.prefetch(out, 2 * thread + 64, thread < 32)
    out.store_vector(2 * thread, [lang.permute_bytes(x, y, selector), lang.permute_bytes(x, 0, 0x9910)])


@twins
def test_permute_bytes_picks_bytes_and_signs(run):
    words, out = np.random.default_rng(0).integers(0, 2**32, (64, 3), U32), np.zeros((64, 2), U32)
    run(permutes, threads=64, words=words, out=out)
    eight = words.view(U8)[:, :8]
    sixteen = np.hstack([eight, (eight >> 7) * 255])
    digits = words[:, 2:] >> np.arange(0, 16, 4) & 15
    np.testing.assert_array_equal(out.view(U8)[:, :4], np.take_along_axis(sixteen, digits, 1))
    np.testing.assert_array_equal(out.view(I32)[:, 1], words.view(np.int16)[:, 0])


@twins
def test_rotate_right_takes_any_count(run):
    def kernel(words, out):
        thread = lang.thread_index()
        out[thread] = lang.rotate_right(words[thread], thread - 16)

    words, out = np.random.default_rng(0).integers(0, 2**32, 64, U32), np.zeros(64, U32)
    run(kernel, threads=64, words=words, out=out)
    assert out.tolist() == [int(x) * (2**32 + 1) >> (i - 16) % 32 & 2**32 - 1 for i, x in enumerate(words)]


@twins
def test_store_matrices_can_transpose(run):
    def kernel(pairs, out):
        thread, tile = lang.thread_index(), lang.shared(1024, U16)
        lang.store_matrices(tile + thread * 8, pairs.load_vector(thread * 4, 4), transposed=True)
        lang.store_matrices(tile + 512 + thread * 8, pairs.load_vector(thread * 4, 4))
        lang.sync_block()
        for at in (thread * 8, 512 + thread * 8):
            out.store_vector(at, list(tile.load_vector(at, 8)))

    halves, out = np.arange(512, dtype=U16).reshape(2, 32, 4, 2), np.zeros((2, 2, 4, 8, 8), U16)
    run(kernel, threads=64, pairs=halves.view(U32), out=out)
    warp, lane, i, half = np.indices(halves.shape)
    np.testing.assert_array_equal(out[0, warp, i, lane % 4 * 2 + half, lane // 4], halves)
    np.testing.assert_array_equal(out[1, warp, i, lane // 4, lane % 4 * 2 + half], halves)


@twins
def test_a_prefetch_changes_nothing_and_may_come_early(run):
    def kernel(boxes, x):
        thread = lang.thread_index()
        lang.prefetch(x, thread * 2, thread < 16)
        with when(thread == 0):
            lang.tma_prefetch(boxes, (4, 8))  # partly past the edge
        lang.wait_for_previous_kernel()
        x[thread] = x[thread] + 1

    x = np.arange(32, dtype=F32)
    run(kernel, boxes=Mapped(np.ones((8, 16), F32), (8, 16)), x=x)
    np.testing.assert_array_equal(x, np.arange(32) + 1)


def test_a_prefetch_is_checked_and_not_counted():
    x = np.zeros((8, 16), F32)
    assert run(lambda x: lang.prefetch(x, 127), x=x).global_requests == 0
    assert_fault(lambda: run(lambda x: lang.prefetch(x, 128), x=x), "out of bounds: this prefetches")
    assert_fault(lambda: run(lambda x: lang.tma_prefetch(x, (0, 1)), x=Mapped(x, (8, 16))), "16 bytes")


def take_turns(out):
    """Two pairs of warps pass a number back and forth."""
    thread, number = lang.thread_index(), lang.shared(64, I32)
    side, place = thread // 64, thread % 64
    with when(side == 1):
        number[place] = place
        lang.arrive_threads(1, 128)
    for turn in lang.loop(0, 3):
        lang.sync_threads(1 + side, 128)
        number[place] = number[place] * 2 + side
        out[(turn * 2 + side) * 64 + place] = number[place]
        with when((turn < 2) | (side == 0)):
            lang.arrive_threads(2 - side, 128)


@twins
def test_arrivals_let_warps_take_turns(run):
    out, number = np.zeros((6, 64), I32), np.arange(64)
    run(take_turns, threads=128, out=out)
    for turn, row in enumerate(out):
        number = number * 2 + turn % 2
        np.testing.assert_array_equal(row, number)


@pytest.mark.parametrize("arriving", [0, 1])
def test_those_who_arrive_learn_nothing(arriving):
    def kernel(out):
        thread, tile = lang.thread_index(), lang.shared(32, I32)
        with when(thread // 32 != arriving):
            tile[thread % 32] = thread
            lang.sync_threads(1, 64)
        with when(thread // 32 == arriving):
            lang.arrive_threads(1, 64)
            out[thread] = tile[thread % 32]

    assert_fault(lambda: run(kernel, threads=64, out=np.zeros(64, I32)), "race", "out[thread]")


@pytest.mark.parametrize("arrivals_first", [True, False])
def test_arriving_a_whole_use_ahead_is_caught(arrivals_first):
    def kernel():
        for arrives in (arrivals_first, not arrivals_first):
            with when(lang.thread_index() // 32 == int(arrives)):
                for _ in range(2):
                    (lang.arrive_threads if arrives else lang.sync_threads)(1, 64)

    assert_fault(lambda: run(kernel, threads=64), "previous use of barrier 1")
