"""Races, uninitialised reads and barriers in shared memory, within a block and across a cluster."""

import numpy as np
import pytest
from simulator.harness import Mapped, assert_fault, run

from gemmsmith import lang
from gemmsmith.lang import F32, I32, U8, U16, U32, U64, loop, otherwise, when


def exchange(first_sync, second_sync, distance, dtype=I32):
    """Twice, each thread writes its own element and reads a partner's."""

    def kernel(out):
        thread, tile = lang.thread_index(), lang.shared(64, dtype)
        for turn in loop(0, 2):
            tile[thread] = (thread + turn).to(dtype)
            first_sync()
            out[thread] = tile[thread ^ distance]
            second_sync()

    out = np.zeros(64, dtype)
    run(kernel, threads=64, out=out)
    return out


def nothing():
    pass


@pytest.mark.parametrize("dtype", [U8, U16, I32, U64], ids=str)
@pytest.mark.parametrize(("sync", "distance"), [(lang.sync_block, 33), (lang.sync_warp, 1), (nothing, 0)])
def test_ordered_accesses_are_no_race(sync, distance, dtype):
    np.testing.assert_array_equal(exchange(sync, sync, distance, dtype), (np.arange(64) ^ distance) + 1)


@pytest.mark.parametrize(("too_little", "distance"), [(nothing, 1), (lang.sync_warp, 32)])
def test_a_race_names_both_lines_and_threads(too_little, distance):
    other = f"by block 0, warp {distance // 32} .thread {distance}."
    write, read = "tile[thread] =", "= tile["
    cause = f"race.*this read after the write {other}"
    assert_fault(lambda: exchange(too_little, lang.sync_block, distance), cause, read, write)
    assert_fault(lambda: exchange(lang.sync_block, too_little, distance), "write after the read", write, read)


def test_a_write_must_follow_every_reader_not_just_the_last():
    def kernel():
        thread, cell = lang.thread_index(), lang.shared(1, I32)
        with when(thread == 0):
            cell[0] = 1
        lang.sync_block()
        with when(thread == 40):
            cell[0] + 1
        with when(thread < 32):
            cell[0] + 2
            lang.sync_warp()
            with when(thread == 0):
                cell[0] = 3

    assert_fault(lambda: run(kernel, threads=64), "read by block 0, warp 1 .thread 40", "= 3", "+ 1")


def test_lanes_may_write_one_address_together_only_if_they_agree():
    def kernel(divisor):
        lang.shared(1, I32)[0] = lang.thread_index() // divisor

    assert run(kernel, divisor=np.int32(32)).shared_requests == 1
    assert_fault(lambda: run(kernel, divisor=np.int32(16)), "race.*same instruction", "lang.shared")


def test_reading_unwritten_bytes_is_an_error():
    def kernel():
        thread, tile = lang.thread_index(), lang.shared(64, U16)
        tile[2 * thread] = 1
        tile.view(U32)[thread] + 1

    assert_fault(lambda: run(kernel), r"uninitialised memory: this reads .*\[1\],", "view(U32)")


@pytest.mark.parametrize(
    ("start", "cause"), [(4, "out of bounds.*has 128 elements"), (-4, "out of bounds"), (1, "misaligned")]
)
def test_a_bad_shared_address_is_caught(start, cause):
    def kernel():
        lang.shared(128, F32).store_vector(4 * lang.thread_index() + start, [0.0] * 4)

    assert_fault(lambda: run(kernel), cause, "store_vector")


@pytest.mark.parametrize(
    ("stride", "count", "conflicts"),
    [(1, 1, 0), (0, 1, 0), (2, 1, 1), (32, 1, 31), (33, 1, 0), (2, 2, 0), (4, 4, 0), (8, 4, 4), (32, 4, 28)],
)
def test_bank_conflicts_of_a_strided_store(stride, count, conflicts):
    def kernel():
        tile, index = lang.shared(64 * 33, F32), lang.thread_index() * stride
        if count == 1:
            tile[index] = 0.0
        else:
            tile.store_vector(index, [0.0] * count)

    record = run(kernel, threads=64)
    assert (record.shared_requests, record.bank_conflicts) == (2, 2 * conflicts)


def test_one_lanes_arrival_publishes_the_others_writes_only_after_a_warp_sync():
    def handover(sync):
        def kernel(out):
            thread, tile, ready = lang.thread_index(), lang.shared(32, I32), lang.shared(1, U64)
            with when(thread == 0):
                lang.barrier_init(ready, 1)
            lang.sync_block()
            with when(thread < 32):
                tile[thread] = thread
                sync()
                with when(thread == 0):
                    lang.barrier_arrive(ready)
            with otherwise():
                lang.barrier_wait(ready, 0)
                out[thread - 32] = tile[thread - 32]

        out = np.zeros(32, I32)
        run(kernel, threads=64, out=out)
        return out.tolist()

    assert handover(lang.sync_warp) == list(range(32))
    assert_fault(lambda: handover(nothing), r"race.*\(thread 1\)", "= tile[", "tile[thread] =")


def with_barrier(use, sync=lang.sync_block):
    def kernel():
        thread, barrier = lang.thread_index(), lang.shared(1, U64)
        with when(thread == 0):
            lang.barrier_init(barrier, 1)
        sync()
        use(thread, barrier)

    return lambda: run(kernel, threads=64)


def test_misuse_of_a_barrier_is_caught():
    def skip_a_phase(thread, barrier):
        with when(thread == 0):
            lang.barrier_arrive(barrier)
            lang.barrier_arrive(barrier)
        lang.barrier_wait(barrier, 1)

    def overwrite(thread, barrier):
        barrier[0] = 0

    assert_fault(with_barrier(lambda _, x: lang.barrier_wait(x, 1), nothing), "may not be set up", "_wait")
    assert_fault(with_barrier(lambda _, x: lang.barrier_arrive(x)), "too many arrivals: 64", "_arrive")
    assert_fault(with_barrier(skip_a_phase), "two phases sooner", "barrier_wait")
    assert_fault(with_barrier(overwrite), "has been a barrier since", "= 0", "barrier_init")


def sum_over_cluster(cluster, publish=lang.cluster_arrive, stay=True):
    def kernel(out):
        thread, block, tile = lang.thread_index(), lang.block_index(), lang.shared(64, I32)
        with when(thread < 32):
            tile.store_vector(2 * thread, [block, thread])
            publish()
            lang.cluster_wait()
            parts = [tile.load_vector_from((thread + i) % cluster, 2 * thread, 2) for i in range(cluster)]
            out[block * 32 + thread] = sum(part[0] + part[1] for part in parts)
        with otherwise():
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()
        if stay:
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()

    out = np.zeros((2 * cluster, 32), I32)
    run(kernel, threads=64, blocks=2 * cluster, cluster=cluster, out=out)
    return out


@pytest.mark.parametrize("publish", [lang.cluster_arrive, lang.cluster_arrive_shared])
@pytest.mark.parametrize("cluster", [1, 3, 8])
def test_blocks_read_each_others_memory(cluster, publish):
    blocks = np.arange(2 * cluster).reshape(2, -1).sum(axis=1).repeat(cluster)
    np.testing.assert_array_equal(
        sum_over_cluster(cluster, publish), blocks[:, None] + cluster * np.arange(32)
    )


def test_a_relaxed_arrival_publishes_no_data():
    assert_fault(
        lambda: sum_over_cluster(2, lang.cluster_arrive_relaxed), "race", "load_vector_from", "store_vector"
    )


def test_a_block_must_outlive_its_readers():
    assert_fault(lambda: sum_over_cluster(2, stay=False), "exited", "load_vector_from")


def copy_box(array, box, swizzle, corner, to=0, wait=True):
    """The elements of shared memory after a TMA load."""
    count = int(np.prod(box))

    def kernel(source, out):
        tile, done = lang.shared(count + 64, array.dtype, align=1024) + to, lang.shared(1, U64)
        lang.barrier_init(done, 1)
        lang.fence_barrier_init()
        lang.tma_load(tile, source, corner, done)
        lang.barrier_arrive_expect(done, count * array.itemsize)
        if wait:
            lang.barrier_wait(done, 0)
            for i in loop(0, count):
                out[i] = tile[i]

    out = np.zeros(box, array.dtype)
    run(kernel, threads=1, source=Mapped(array, box, swizzle), out=out)
    return out


@pytest.mark.parametrize(("swizzle", "rows_alike"), [(128, 1), (64, 2), (32, 4)])
def test_a_box_is_swizzled_as_on_the_gpu(swizzle, rows_alike):
    chunks = swizzle // 16
    array = np.arange(16 * chunks * 2, dtype=U64).reshape(16, -1)
    got = copy_box(array, array.shape, swizzle, (0, 0)).reshape(16, chunks, 2)
    for row, chunk in np.ndindex(16, chunks):
        assert got[row, chunk ^ row // rows_alike % chunks, 0] == array[row, 2 * chunk]


@pytest.mark.parametrize("corner", [(0, 0), (-1, -4), (2, 4), (9, 0), (-9, 0), (0, 40)])
def test_a_box_has_zeros_outside_its_array(corner):
    array = np.lib.stride_tricks.as_strided(np.arange(1, 20, dtype=I32), (3, 7), (16, 4))  # rows overlap
    row, col = (x + 50 for x in corner)
    expected = np.pad(array, 50)[row : row + 4, col : col + 8]
    np.testing.assert_array_equal(copy_box(array, (4, 8), 0, corner), expected)


def test_a_bad_copy_is_caught():
    array = np.zeros((4, 8), I32)
    assert_fault(lambda: copy_box(array, (4, 8), 0, (0, 2)), "16 bytes in its row", "tma_load")
    assert_fault(lambda: copy_box(array, (4, 8), 0, (0, 0), to=16), "128 bytes", "tma_load")
    assert_fault(lambda: copy_box(array, (4, 8), 0, (0,)), "has 2 axes", "tma_load")
    assert_fault(lambda: copy_box(array, (4, 8), 0, (0, 0), wait=False), "exited while", "tma_load")


@pytest.mark.parametrize("k_major", [True, False])
def test_wgmma_reads_unswizzled_matrices_that_threads_wrote(k_major):
    a = np.random.default_rng(0).integers(-3, 4, (64, 16)).astype(lang.F16)
    matrices = a.reshape(8, 8, 2, 8).transpose((0, 2, 1, 3) if k_major else (0, 2, 3, 1)).copy()

    def kernel(source, out):
        thread, tile = lang.thread_index(), lang.shared(1024, lang.F16)
        tile.store_vector(thread * 8, list(source.load_vector(thread * 8, 8)))
        lang.sync_block()
        lang.fence_async_proxy()  # after the sync serves as well as before it
        acc = lang.Registers.filled(8, 1.0)
        operand = lang.matrix_descriptor(tile, leading=128, stride=256, swizzle=0)
        lang.wgmma_fence()
        lang.wgmma(acc, operand, operand, lang.F16, a_k_major=k_major, b_k_major=k_major)
        lang.wgmma_commit()
        lang.wgmma_wait(0, acc)
        for i, value in enumerate(acc):
            row = thread // 32 * 16 + thread % 32 // 4 + 8 * (i // 2 % 2)
            out[row * 16 + 8 * (i // 4) + thread % 4 * 2 + i % 2] = value

    out = np.zeros((64, 16), F32)
    run(kernel, threads=128, source=matrices, out=out)
    np.testing.assert_array_equal(out, a @ a[:16].T + 1)
