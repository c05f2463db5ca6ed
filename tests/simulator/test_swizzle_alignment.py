"""TMA and wgmma swizzle by the address in shared memory, so a box needs only 128 bytes of alignment."""

import numpy as np
import pytest
from support.layouts import DENSE
from support.numbers import F16, F32, integers

import gemmsmith as gs
from gemmsmith import lang


def copy_and_multiply(offset, args):
    source, raw, out = args.tensor_map("source", F16), args.pointer("raw", F16), args.pointer("out", F32)
    box, filled = lang.shared(5120, F16, align=1024) + offset // 2, lang.shared(1, lang.U64, align=8)
    thread = lang.thread_index()
    with lang.when(thread == 0):
        lang.barrier_init(filled, 1)
        lang.fence_barrier_init()
    lang.sync_block()
    with lang.when(thread == 0):
        lang.barrier_arrive_expect(filled, 64 * 128)
        lang.tma_load(box, source, (0, 0), filled)
    lang.barrier_wait(filled, 0)
    for i in range(0, 4096, 128):
        raw[thread + i] = box[thread + i]
    acc, descriptor = (
        lang.Registers.filled(32, 0.0),
        lang.matrix_descriptor(box, leading=16, stride=1024, swizzle=128),
    )
    lang.wgmma_fence()
    lang.wgmma(acc, descriptor, descriptor, F16, accumulate=False)
    lang.wgmma_commit()
    lang.wgmma_wait(0, acc)
    for i in range(32):
        row, col = thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2
        out[row * 64 + col] = acc[i]


@pytest.mark.parametrize("offset", [0, 128, 640])
def test_a_box_off_its_boundary_is_swizzled_by_address_and_multiplies_right(target, offset):
    values = integers((64, 64), F16)
    raw, out = target.output((512, 8), F16, DENSE), target.output((64, 64), F32, DENSE)
    run = gs.launch(lambda args: copy_and_multiply(offset, args), blocks=1, threads=128)
    run(source=gs.TensorMap(target.input(values), (64, 64), swizzle=128), raw=raw, out=out)
    rows, chunks = np.ogrid[:64, :8]
    target.check(
        raw, values.reshape(64, 8, 8)[rows, chunks ^ (rows + offset // 128) % 8].reshape(512, 8).astype(float)
    )
    first = values[:, :16].astype(float)
    target.check(out, first @ first.T)
