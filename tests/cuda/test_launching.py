"""What the driver is given at each launch, and that repeated calls on a GPU follow their arrays."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.numbers import integers, product
from support.targets import on_gpu

import gemmsmith as gs
from gemmsmith import lang
from gemmsmith.backends import cuda
from gemmsmith.backends.cuda import bound_kernel
from gemmsmith.backends.device import MODELS
from gemmsmith.backends.interface import Launch, Number, Region, TensorMapSpec
from gemmsmith.lang import F32

HIGH = 2**47  # it doesn't fit 32 bits


def scaling(args):
    lang.prefetch_tensor_map(args.tensor_map("a", F32))
    args.pointer("out", F32)[0] = args.scalar("alpha", F32)


def bound(alpha=Number(2), rows=8):  # noqa: B008
    a, out = (Region(slot, F32, (rows, 8), (16, 1)) for slot in range(2))
    arguments = {"a": TensorMapSpec(a, (8, 8), 0), "out": out, "alpha": alpha}
    return cuda.gpu(0).bind([Launch(lang.trace(scaling, "scaling", threads=32), 7, arguments)])


def launched(fake):
    assert {(x.context, x.blocks) for x in fake.launches} == {(fake.primary(), 7)}
    return [([x.args["a"][0], x.args["out"], x.args["alpha"]], x.stream) for x in fake.launches]


with_any_alpha = pytest.mark.parametrize("alpha", [Number(2), 1.0], ids=["given", "fixed"])


def test_each_launch_has_its_own_addresses_numbers_and_stream(fake):
    start, values, expected = bound(), [], []
    for a, out, alpha, stream in [
        (0, 16, 1, 0),
        (0, 16, 2, 0),
        (32, 16, 2, fake.new_stream(fake.primary())),
        (32, 48, 2, 0),
        (0, 16, 1, 2),
    ]:
        values[:] = HIGH + a, HIGH + out, alpha
        with fake.inside(fake.primary()):
            start(values, stream)
        expected.append((values[:], stream))
    assert launched(fake) == expected


@pytest.mark.parametrize("most_saved", [3, 8192])
def test_launches_that_take_turns_with_their_addresses(fake, monkeypatch, most_saved):
    monkeypatch.setattr(bound_kernel, "_MOST_SAVED", most_saved)
    starts, random, expected = [bound(), bound(rows=4)], np.random.default_rng(0), []
    for which, a, out in random.integers(0, (2, 3, 2), (60, 3)).tolist():
        values = [HIGH + 16 * a, HIGH + 16 * out, which]
        with fake.inside(fake.primary()):
            starts[which](values, 0)
        expected.append((values, 0))
    assert launched(fake) == expected
    assert len(bound_kernel._saved_arguments) <= most_saved


@with_any_alpha
def test_a_repeated_launch_follows_addresses_streams_and_contexts(fake, alpha):
    start, values, expected, primary = bound(alpha), [], [], fake.primary()
    for a, stream, context in [
        *[(0, 0, primary)] * 2,
        (0, 0, 0),
        (16, 0, primary),
        (16, 2, primary),
        (0, 2, fake.primary(gpu=1)),
        (0, 0, primary),
    ]:
        values[:] = HIGH + a, HIGH, 1
        with fake.inside(context):
            start(values, stream)
        expected.append((values[:], stream))
    assert launched(fake) == expected


def test_the_driver_gets_a_tensor_map_with_its_innermost_axis_first(fake):
    a = TensorMapSpec(
        Region(0, F32, (3, 100, 40), (4800, 48, 1)), (1, 16, 32), 128, tf32=True, fetched_bytes=256
    )
    arguments = {"a": a, "out": a.region, "alpha": 1.0}
    cuda.gpu(0).bind([Launch(lang.trace(scaling, "scaling", threads=32), 7, arguments)])([HIGH], 0)
    driver = fake.driver
    assert fake.encoded == [
        (
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
            *([40, 100, 3], [192, 19200], [32, 16, 1], [1, 1, 1]),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    ]


@pytest.mark.parametrize("cluster", [1, 4])
def test_in_a_graph_a_kernel_starts_early_only_after_one_of_ours(fake, cluster):
    program = lang.trace(lambda args: lang.wait_for_previous_kernel(), "empty", threads=32)
    start, stream = cuda.gpu(0).bind([Launch(program, 8, {}, cluster)] * 2), fake.new_stream(fake.primary())
    fake.capturing.add(stream)
    start([], stream)
    start([], stream)
    fake.order.append("another library's kernel")
    start([], stream)
    fake.capturing.clear()
    start([], stream)
    early = ["PROGRAMMATIC_STREAM_SERIALIZATION" in x.attributes for x in fake.launches]
    assert early == [False, True, True, True, False, True, True, True]
    assert all(("CLUSTER_DIMENSION" in x.attributes) == (cluster > 1) for x in fake.launches)


@pytest.mark.parametrize("cluster", [1, 4])
@pytest.mark.parametrize("early", [False, True])
def test_the_driver_gets_the_launch_config(fake, cluster, early):
    def kernel(args):
        lang.shared(4000)
        lang.wait_for_previous_kernel()

    cuda.gpu(0).bind([Launch(lang.trace(kernel, "empty", threads=96), 8, {}, cluster, early)])([], 0)
    attributes = {"CLUSTER_DIMENSION": (4, 1, 1)} if cluster > 1 else {}
    attributes |= {"PROGRAMMATIC_STREAM_SERIALIZATION": 1} if early else {}
    (x,) = fake.launches
    assert (x.blocks, x.threads, x.shared_bytes, x.attributes) == (8, 96, 4000, attributes)


@pytest.mark.parametrize("given", [(), ("bool",), ("int8", "float64")])
def test_scalars_of_every_width(fake, given):
    values = {"bool": False, "int8": -3, "uint16": 2**15, "int32": -7, "float32": 0.5, "int64": -(2**40)}
    values |= {"uint32": 2**32 - 1, "uint64": 2**63, "float64": 0.1}
    program = lang.trace(lambda args: [args.scalar(x, np.dtype(x)) for x in values], "scalars", threads=32)
    arguments = values | {name: Number(i) for i, name in enumerate(given)}
    cuda.gpu(0).bind([Launch(program, 1, arguments)])([values[x] for x in given], 0)
    assert fake.launches[0].args == values


def test_a_zero_keeps_its_sign(fake):
    start = bound()
    for zero in (0.0, -0.0):
        start([HIGH, HIGH, zero], 0)
    assert [math.copysign(1, values[2]) for values, _ in launched(fake)] == [1, -1]


@with_any_alpha
def test_a_launch_after_an_error(fake, alpha):
    start = bound(alpha)
    start([HIGH, HIGH, 1], 0)
    fake.error = 1
    for address in (HIGH, HIGH + 16):  # the launch fails, then the map
        with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
            start([address, address, 1], 0)
    fake.error = 0
    start([HIGH, HIGH, 1], 0)
    assert launched(fake)[-1] == launched(fake)[0]


@pytest.mark.parametrize(
    ("architecture", "rows", "is_cleared"),
    [("sm_120", 2048, True), ("sm_100", 8, True), ("sm_120", 2049, False), ("sm_90", 8, False)],
)
def test_on_blackwell_a_map_of_under_128_kib_has_bit_85_cleared(fake, architecture, rows, is_cleared):
    fake.gpus = [MODELS[architecture]]
    start = bound(rows=rows)
    for address in (HIGH, HIGH + 16):
        start([address, HIGH, 1], 0)
    assert [x.args["a"][1] for x in fake.launches] == [2**64 - 1 - is_cleared * 2**21] * 2


@on_gpu
def test_a_repeated_call_from_a_thread_with_no_context(target):
    values = integers((256, 256))
    a, out = target.input(values), target.output((256, 256))
    multiply = gs.plan(a, a, out=out)
    for _ in range(3):
        multiply(a, a, out=out)
    out.zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(multiply, a, a, out=out).result()
    target.check(out, product(values, values))


@on_gpu
@pytest.mark.parametrize("planned", [False, True])
def test_repeated_calls_follow_arrays_streams_and_captures(target, planned):
    torch, values = target.torch, [integers((256, 256), seed=i) for i in range(3)]
    b, *lefts = map(target.input, values)
    multiply = gs.plan(lefts[0], b) if planned else gs.matmul
    outs = [torch.empty_like(b) for _ in lefts]
    for i in (0, 0, 1, 0, 1, 1):
        target.check(multiply(lefts[i], b), product(values[1 + i], values[0]))
        target.check(multiply(lefts[i], b, out=outs[i].zero_()), product(values[1 + i], values[0]))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # on another stream
        results = multiply(lefts[1], b), multiply(lefts[1], b, out=outs[1])
    multiply(lefts[0], b, out=outs[0])
    lefts[1].copy_(b)
    graph.replay()
    for result in results:
        target.check(result, product(values[0], values[0]))
