"""The simulator follows its device: the width of a warp, and which instructions exist."""

import numpy as np
import pytest
from simulator.harness import assert_fault, run, twins

from gemmsmith import lang
from gemmsmith.backends.device import MODELS
from gemmsmith.lang import F16, I32, when

NARROW, WIDE = MODELS["gfx1100"], MODELS["gfx942"]
both_widths = pytest.mark.parametrize("device", [NARROW, WIDE], ids=["32", "64"])


def identities(out):
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    thread = lang.thread_index()
    out.store_vector(2 * thread, [lang.warp_index(), lang.shuffle(thread, thread + 33)])


def expected_identities(width):
    return [[t // width, t // width * width + (t + 33) % width] for t in range(128)]


@both_widths
def test_a_warp_is_as_wide_as_the_devices(device):
    out = np.zeros((128, 2), I32)
    record = run(identities, threads=128, device=device, out=out)
    assert out.tolist() == expected_identities(device.warp_size)
    assert record.global_requests == 128 // device.warp_size


@twins
def test_the_same_kernel_serves_nvidia(run):
    out = np.zeros((128, 2), I32)
    run(identities, threads=128, out=out)
    assert out.tolist() == expected_identities(32)


@both_widths
def test_requests_sectors_and_banks_are_counted_by_warp(device):
    def kernel(x):
        lang.shared(256, I32)[2 * lang.thread_index()] = x[0]

    record, warps = run(kernel, threads=128, device=device, x=np.ones(1, I32)), 128 // device.warp_size
    assert (record.global_sectors, record.shared_requests) == (warps, warps)
    assert record.bank_conflicts == 4  # the banks serve 32 lanes at a time at either width


def test_sync_warp_reaches_only_as_far_as_the_warp():
    def kernel(out):
        thread, tile = lang.thread_index(), lang.shared(64, I32)
        tile[thread] = thread
        lang.sync_warp()
        out[thread] = tile[thread ^ 32]

    out = np.zeros(64, I32)
    run(kernel, threads=64, device=WIDE, out=out)
    np.testing.assert_array_equal(out, np.arange(64) ^ 32)
    assert_fault(lambda: run(kernel, threads=64, device=NARROW, out=out), "race.*warp 1", "tile[thread ^ 32]")


def test_32_threads_are_half_of_a_wide_warp():
    def kernel():
        with when(lang.thread_index() < 32):
            lang.sync_warp()

    run(kernel, threads=64, device=NARROW)
    assert_fault(
        lambda: run(kernel, threads=64, device=WIDE), r"warp 0 \(threads 0-31\).*rest of", "sync_warp"
    )


@pytest.mark.parametrize(
    ("kernel", "architecture", "cause"),
    [
        (lambda: lang.copy_async_commit(), "gfx942", "`copy_async_commit` needs NVIDIA's sm_80"),
        (lambda: lang.copy_async_commit(), "sm_75", "`copy_async_commit` needs NVIDIA's sm_80"),
        (lambda: lang.mma(lang.Registers.filled(4, 0.0), [0] * 4, [0] * 2, F16), "sm_75", "`mma` needs"),
        (lambda: lang.wgmma_fence(), "sm_100", "`wgmma_fence` needs NVIDIA's sm_90"),
        (lambda: lang.release_registers(40), "sm_120", "`release_registers_40` needs NVIDIA's sm_90"),
        (lambda: lang.elect_one(), "sm_89", "`elect_one` needs NVIDIA's sm_90"),
        (lambda: lang.elect_one(), "sm_80", "`elect_one` needs NVIDIA's sm_90"),
        (lambda: lang.wgmma_fence(), "sm_80", "`wgmma_fence` needs NVIDIA's sm_90"),
    ],
)
def test_an_instruction_that_the_device_lacks_is_refused(kernel, architecture, cause):
    assert_fault(lambda: run(kernel, device=MODELS[architecture]), f"{cause}.* is {architecture}", "lambda")


def test_a_cluster_needs_hopper():
    assert_fault(
        lambda: run(lang.sync_block, blocks=2, cluster=2, device=MODELS["sm_80"]), "cluster of 2 needs"
    )
