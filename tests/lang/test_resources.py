"""Registers and spills, as the compiler reports them."""

import pytest

from gemmsmith import lang

resources = pytest.importorskip("gemmsmith.backends.cuda.resources").resources


def sums(threads):
    """Keeps 96 values alive through a loop."""

    def kernel(args):
        x, acc = args.pointer("x", lang.F32), lang.Registers.filled(96, 0.0)
        lang.shared(100, lang.F32)
        for turn in lang.loop(0, args.scalar("turns", lang.I32), unroll=1):
            for i in range(96):
                acc[i] = acc[i] + x[turn + i + lang.thread_index()]
        for i, value in enumerate(acc):
            x[i * threads + lang.thread_index()] = value

    return lang.trace(kernel, "sums", threads=threads)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_larger_block_has_fewer_registers_and_spills(architecture):
    roomy, cramped = resources(sums(128), architecture), resources(sums(1024), architecture)
    assert 96 < roomy.registers <= 255
    assert (roomy.spill_bytes, roomy.shared_bytes) == (0, 400)
    assert cramped.registers <= 64
    assert cramped.spill_bytes >= 4 * (96 - 64)
