"""The drawings in docs/hopper.md, against what the instructions do in the simulator and on the GPU."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.targets import parameters

from gemmsmith import lang
from gemmsmith.backends import cuda
from gemmsmith.backends.device import H200
from gemmsmith.backends.interface import Launch, Region, TensorMapSpec
from gemmsmith.backends.simulator import Simulator
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import F16, F32, U64

MANUAL = (Path(__file__).parents[2] / "docs" / "hopper.md").read_text(encoding="utf-8")
SWIZZLE, FIELDS, OFFSETS, ACCUMULATOR = re.findall(r"```text\n(.*?)```", MANUAL, re.DOTALL)
ROW, COL = np.indices((128, 64))


def drawn_rows(drawing):
    return {int(row): cells.split() for row, cells in re.findall(r"^row (\d+) (.*)", drawing, re.MULTILINE)}


@pytest.fixture(params=parameters("simulator", "gpu"))
def run(request):
    """Loads `box` by TMA, with 16 rows of the identity. Gives what `look` returns, a row for each thread."""

    def run(box, look, dtype, count):
        def kernel(args):
            maps, out = [args.tensor_map(name, F16) for name in ("box", "eye")], args.pointer("out", dtype)
            tiles = [lang.shared(rows * 64, F16, align=1024) for rows in (128, 16)]
            done, thread = lang.shared(1, U64), lang.thread_index()
            with lang.when(thread == 0):
                lang.barrier_init(done, 1)
                lang.fence_barrier_init()
            lang.sync_block()
            with lang.when(thread == 0):
                lang.barrier_arrive_expect(done, (128 + 16) * 128)
                for tile, source in zip(tiles, maps, strict=True):
                    lang.tma_load(tile, source, (0, 0), done)
            lang.barrier_wait(done, 0)
            for i, value in enumerate(look(*tiles)):
                out[thread * count + i] = value

        arrays = [box.astype(F16), np.eye(16, 64, dtype=F16), np.zeros((128, count), dtype)]
        a, b, out = (Region(i, x.dtype, x.shape, (x.shape[1], 1)) for i, x in enumerate(arrays))
        arguments = {"box": TensorMapSpec(a, a.shape, 128), "eye": TensorMapSpec(b, b.shape, 128), "out": out}
        launches = [Launch(lang.trace(kernel, "look", threads=128), 1, arguments)]
        if request.param == "simulator":
            Simulator(H200).bind(launches)([x.ctypes.data for x in arrays], 0)
            return arrays[2]
        from gemmsmith.arrays.device_array import DeviceArray

        copies = [DeviceArray.from_host(x) for x in arrays]
        cuda.gpu(0).bind(launches)([x.memory.address for x in copies], DeviceArray.stream)
        return copies[2].to_host()

    return run


def copied_by_wgmma(run, box, offsets):
    """Each thread's 8 sums, for each offset from the box's descriptor."""

    def look(*tiles):
        a, b = (lang.matrix_descriptor(tile, leading=0, stride=1024, swizzle=128) for tile in tiles)
        for offset in offsets:
            acc = lang.Registers.filled(8, 0.0)
            lang.wgmma_fence()
            lang.wgmma(acc, a + offset, b, F16)
            lang.wgmma_commit()
            lang.wgmma_wait(0, acc)
            yield from acc

    return run(box, look, F32, 8 * len(offsets))


def test_the_swizzle(run):
    chunks = run(COL // 8, lambda box, _: [box[lang.thread_index() * 64 + 8 * i] for i in range(8)], F16, 8)
    assert [list(map(int, cells)) for cells in drawn_rows(SWIZZLE).values()] == chunks[:9].tolist()


@pytest.mark.parametrize(("swizzle", "code"), [(128, 1), (64, 2), (32, 3), (0, 0)])
def test_the_descriptors_fields(run, swizzle, code):
    def look(box, _):
        return [lang.matrix_descriptor(box + x, leading=48, stride=80, swizzle=swizzle) for x in (0, 56)]

    first, later = map(int, run(ROW, look, U64, 2)[0])
    bits = zip(re.findall(r"[a-z]+", FIELDS), re.findall(r"(\d+)\.\.(\d+)", FIELDS), strict=True)
    masks = {name: (2 << int(high)) - (1 << int(low)) for name, (high, low) in bits}
    fields = {name: (later & mask) // (mask & -mask) for name, mask in masks.items()}
    assert fields == {"swizzle": code, "stride": 5, "leading": 3, "start": (first & masks["start"]) + 7}
    assert later & ~sum(masks.values()) == 0


def test_the_descriptors_offsets(run):
    offsets = [int(x) for x in re.findall(r"(\d+) \|", OFFSETS)]
    parts = copied_by_wgmma(run, ROW // 64 * 4 + COL // 16, offsets)
    assert parts.tolist() == [np.repeat(range(8), 8).tolist()] * 128


def test_the_accumulator(run):
    sums = copied_by_wgmma(run, ROW * 16 + COL % 16, [0])
    cells = [
        (row, 2 * j, cell) for row, line in drawn_rows(ACCUMULATOR).items() for j, cell in enumerate(line)
    ]
    assert len(cells) == 7 * 8
    for row, col, cell in cells:
        lane, i = map(int, cell.split(":"))
        assert sums[lane, i : i + 2].tolist() == [row * 16 + col, row * 16 + col + 1]
    t, i = np.indices(sums.shape)
    row, col = (
        eval(x, {"t": t, "i": i}) for x in re.search(r"`(t //.*?)` and column `(.*?)`", MANUAL).groups()
    )
    assert (sums == row * 16 + col).all()


def test_the_table_of_tiles():
    def useful(m, n, size):
        waves = ceil_div(ceil_div(size, m) * ceil_div(size, n), H200.multiprocessors)
        return f"{size**2 / (waves * H200.multiprocessors * m * n):.0%}"

    lines = re.findall(r"^\| (\d+) x (\d+) \| (.*) \|$", MANUAL, re.MULTILINE)
    assert lines
    for *tile, cells in lines:
        m, n = map(int, tile)
        stage = 128 * (m + n)
        numbers = round(m * n / (m + n)), stage, (H200.shared_bytes - 2 * 16384) // stage, m * n // 256
        assert cells.split(" | ") == [*(f"{x:,}" for x in numbers), useful(m, n, 3072), useful(m, n, 8192)]
