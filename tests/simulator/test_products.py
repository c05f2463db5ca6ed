"""A TMA and wgmma ring gives exact products, and each fault planted in it is caught at its line."""

import itertools

import numpy as np
import pytest
from simulator.harness import assert_fault
from simulator.ring_kernel import Product, multiply

from gemmsmith.lang import F16


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(("a_k_major", "b_k_major"), list(itertools.product((True, False), repeat=2)))
def test_every_layout_is_exact_past_the_edges(swizzle, a_k_major, b_k_major):
    product = Product(block_n=128, swizzle=swizzle, a_k_major=a_k_major, b_k_major=b_k_major)
    got, expected, _ = multiply(product, 72, 136, 200)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("block_n", [8, 24, 200, 256])
def test_any_width_in_steps_of_eight(block_n):
    got, expected, _ = multiply(Product(block_n=block_n, dtype=F16), 64, block_n, 128)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("b_k_major", [True, False])
@pytest.mark.parametrize(("cluster", "consumers"), [(2, 2), (4, 1), (8, 1)])
def test_multicast_is_exact(cluster, consumers, b_k_major):
    got, expected, _ = multiply(
        Product(cluster=cluster, consumers=consumers, b_k_major=b_k_major), 264, 64, 320
    )
    np.testing.assert_array_equal(got, expected)


def test_the_record_counts_copies_and_flops():
    _, _, record = multiply(Product(cluster=2), 128, 64, 256)
    assert (record.blocks, record.threads, record.cluster) == (2, 256, 2)
    assert record.mma_flops == 2 * 128 * 64 * 256
    assert record.tma_bytes == 2 * (128 * 256 + 64 * 256 + 128 * 64)  # the pair fetches B once
    assert record.global_requests == 0


FAULTS = {
    "no filled wait": ("in flight.*Wait for the copy's barrier", "lang.wgmma(", "tma_load("),
    "no drained wait": ("in flight", "tma_load(", "tma_load("),
    "early release": ("in flight.*wgmma_wait", "tma_load(", "lang.wgmma("),
    "no mma wait": ("accumulator that is in flight", "sums = ", "lang.wgmma("),
    "unnamed": ("Name the accumulator", "sums = ", "lang.wgmma("),
    "no mma fence": ("wgmma_fence", "lang.wgmma("),
    "wrong swizzle": ("wrong swizzle.*64.*128", "lang.wgmma(", "tma_load("),
    "no proxy fence": ("missing proxy fence", "tma_store(", "store_matrices("),
    "no store wait": ("in flight.*tma_wait_read", "store_matrices(", "tma_store("),
    "no warp sync": ("in flight.*sync with this one", "store_matrices(", "tma_store("),
    "no last wait": ("exits with a TMA store in flight", "tma_store("),
    "no init fence": ("fence_barrier_init", "tma_load("),
    "no grid wait": ("previous kernel may still be running", "tma_load("),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    message = assert_fault(lambda: multiply(Product(fault=fault), 64, 64, 320), *FAULTS[fault])
    assert "block 0, warp" in message


@pytest.mark.parametrize(
    ("fault", "cause", "source"),
    [
        ("no cluster sync", "block 1 may not be set up yet", "tma_multicast("),
        ("no init fence", "fence_barrier_init", "tma_load("),
        ("early exit", "exited", "barrier_arrive_in("),
        ("early release", "in flight.*wgmma_wait", "lang.tma_"),
    ],
)
def test_a_fault_between_blocks_is_caught(fault, cause, source):
    assert_fault(lambda: multiply(Product(cluster=2, fault=fault), 128, 64, 320), cause, source)


def test_a_deadlock_says_where_each_warp_waits():
    message = assert_fault(lambda: multiply(Product(fault="extra bytes"), 64, 64, 320), "deadlock")
    assert "warps 4-7: waiting for the barrier" in message
    assert "lacks 16 bytes" in message
    assert "warp 0 (thread 0): waiting for the barrier" in message
    assert "(threads 1-127): waiting for the cluster's barrier" in message


def test_an_overdrawn_register_pool_is_caught():
    message = assert_fault(
        lambda: multiply(Product(consumers=2, fault="greedy"), 128, 64, 320), "overdrawn register pool"
    )
    assert "from 168 to 240" in message
    assert "at most 224" in message


def test_a_stored_row_that_is_not_whole_chunks_overwrites_its_neighbours():
    assert_fault(
        lambda: multiply(Product(), 64, 62, 64), "overwrites 4 bytes past each row of `c`", "tma_store("
    )
