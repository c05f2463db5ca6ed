"""Threads part ways and meet again as they do on a GPU."""

import random

import numpy as np
import pytest
from simulator.harness import assert_fault, run

from gemmsmith import lang
from gemmsmith.lang import I32, U64, loop, otherwise, when


def random_statements(rng, depth):
    kinds = ["set", "set", "register", *(["when", "loop"] if depth else [])]
    return [
        (kind, rng.randrange(3), rng.randrange(3), rng.randrange(2, 6))
        + (
            (random_statements(rng, depth - 1), random_statements(rng, depth - 1))
            if kind in ("when", "loop")
            else ()
        )
        for kind in rng.choices(kinds, k=rng.randrange(1, 4))
    ]


def in_python(statements, x, registers):
    for kind, i, j, number, *bodies in statements:
        if kind == "set":
            x[i] = (x[i] * number + x[j] + registers[number % 4]) % 1009
        elif kind == "register":
            registers[x[i] % 4] = (registers[x[j] % 4] + number) % 1009
        elif kind == "when":
            in_python(bodies[x[i] % number != 0], x, registers)
        else:
            for turn in range(x[i] % 2, x[j] % number):
                x[j] += turn
                in_python(bodies[0], x, registers)


def in_kernel(statements, x, registers):
    for kind, i, j, number, *bodies in statements:
        if kind == "set":
            x[i].set((x[i] * number + x[j] + registers[number % 4]) % 1009)
        elif kind == "register":
            registers[x[i] % 4] = (registers[x[j] % 4] + number) % 1009
        elif kind == "when":
            with when(x[i] % number == 0):
                in_kernel(bodies[0], x, registers)
            with otherwise():
                in_kernel(bodies[1], x, registers)
        else:
            for turn in loop(x[i] % 2, x[j] % number):
                x[j].set(x[j] + turn)
                in_kernel(bodies[0], x, registers)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_divergent_program_matches_python(seed):
    rng = random.Random(seed)
    statements = [x for _ in range(3) for x in random_statements(rng, 3)]

    def kernel(out):
        thread = lang.thread_index()
        x, registers = [lang.Var(thread), lang.Var(thread // 32), lang.Var(7)], lang.Registers.filled(4, 1)
        in_kernel(statements, x, registers)
        for i, value in enumerate([*x, *registers]):
            out[thread * 7 + i] = lang.shuffle(value, thread)  # only a whole warp can shuffle

    out = np.zeros((96, 7), I32)
    run(kernel, threads=96, out=out)
    for thread, got in enumerate(out.tolist()):
        x, registers = [thread, thread // 32, 7], [1] * 4
        in_python(statements, x, registers)
        assert got == x + registers


def test_lanes_go_on_while_another_of_their_warp_waits():
    def kernel(out):
        thread, box, ready = lang.thread_index(), lang.shared(1, I32), lang.shared(1, U64)
        with when(thread == 0):
            lang.barrier_init(ready, 1)
        lang.sync_block()
        got = lang.Var(0)
        with when(thread == 0):
            lang.barrier_wait(ready, 0)
            got.set(box[0])
        with when(thread == 5):
            box[0] = 42
            lang.barrier_arrive(ready)
        out[thread] = lang.shuffle(got, 0)

    out = np.zeros(64, I32)
    run(kernel, threads=64, out=out)
    assert out.tolist() == [42] * 32 + [0] * 32


def test_warps_meet_at_numbered_barriers_from_different_branches():
    def kernel(out):
        thread, warp, tile = lang.thread_index(), lang.warp_index(), lang.shared(128, I32)
        with when(warp % 2 == 1):
            tile[thread] = thread
            lang.sync_threads(1 + warp // 2, 64)
        with otherwise():
            lang.sync_threads(1 + warp // 2, 64)
            out[thread] = tile[thread + 32]

    out = np.zeros((4, 32), I32)
    run(kernel, threads=128, out=out)
    np.testing.assert_array_equal(out[::2], np.arange(128).reshape(4, 32)[1::2])


def test_a_block_sync_does_not_wait_for_warps_that_have_exited():
    def kernel(out):
        thread, tile = lang.thread_index(), lang.shared(64, I32)
        with when(thread < 64):
            tile[thread] = thread
            lang.sync_block()
            out[thread] = tile[63 - thread]

    out = np.zeros(64, I32)
    run(kernel, threads=160, out=out)
    assert out.tolist() == list(range(63, -1, -1))


def test_part_of_a_warp_at_a_shuffle_is_a_deadlock():
    def kernel():
        with when(lang.thread_index() < 40):
            lang.shuffle(lang.thread_index(), 0)

    assert_fault(lambda: run(kernel, threads=64), r"threads 32-39\): waiting for the rest", "shuffle")


def test_a_numbered_barrier_that_too_few_reach_is_a_deadlock():
    def kernel():
        lang.sync_threads(3, 128)

    assert_fault(lambda: run(kernel, threads=64), "barrier 3, with 64 of 128 threads", "sync_threads")


def test_a_register_index_out_of_range_is_caught():
    def kernel():
        lang.Registers.filled(4, 0)[lang.thread_index()] = 1

    assert_fault(lambda: run(kernel), r"thread 4\): out of bounds: index 4 in an array of 4", "Registers")


def test_a_loop_that_would_never_end_is_caught():
    def kernel(step):
        for _ in loop(0, 4, step):
            lang.sync_warp()

    assert_fault(lambda: run(kernel, step=np.int32(0)), "step must be positive, not 0", "loop(")
