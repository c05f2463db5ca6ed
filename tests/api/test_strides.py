"""Views give what their contiguous copies would, and nothing beside `out` is written."""

import numpy as np
import pytest
from support.designs import PERSISTENT, both_kernels
from support.layouts import AWKWARD, COLUMNS, DENSE, MISALIGNED, REVERSED, ROWS, strided
from support.numbers import BF16, F16, F32, integers, operands, product
from support.targets import cases, everywhere, on

import gemmsmith as gs


@everywhere
@both_kernels
def test_write_past_the_edge(target, params):
    a, b = operands(32, 470, 16)
    expected = np.full((32, 512), 7, BF16)
    buffer = target.updated(expected, DENSE)
    gs.matmul(target.input(a), target.input(b), out=buffer[:, :470], params=params)
    expected[:, :470] = product(a, b)
    target.check(buffer, expected)


@everywhere
@pytest.mark.parametrize("which", ["a", "b", "c", "out"])
def test_misaligned_base(target, which):
    layouts = {name: DENSE._replace(offset=int(name == which)) for name in ("a", "b", "c", "out")}
    a, b, c = (target.input(np.ones((64, 64), F16), layouts[name]) for name in "abc")
    result = gs.gemm(a, b, c, beta=2, out=target.output((64, 64), F16, layouts["out"]))
    target.check(result, np.full((64, 64), 66))


@pytest.mark.parametrize("offset", [2, 4, 8])
def test_a_base_that_is_partly_aligned(target, offset):
    layout = ROWS._replace(offset=offset)
    target.check_product((24, 40), (40, 32), (layout, layout), layout)


def check_strides_everywhere(target, layout):
    a, b, c = integers((2, 19, 21)), integers((2, 21, 13)), integers((2, 19, 13))
    result = gs.gemm(*(target.input(x, layout) for x in (a, b, c)), out=target.output(c.shape, BF16, layout))
    target.check(result, product(a, b) + c)


@on("simulator", "numpy", "torch_cpu", "torch_gpu")
@cases("layout", AWKWARD)
def test_any_strides(target, layout):
    check_strides_everywhere(target, layout)


@on("simulator", "numpy", "cupy_gpu")
@cases("layout", {**REVERSED, "batch_reversed": ROWS._replace(reversed_axes=(-3,))})
def test_any_strides_reversed(target, layout):
    check_strides_everywhere(target, layout)


@both_kernels
@pytest.mark.parametrize("strides", [(0, 24, 1), (640, 0, 1), (640, 1, 0), (640, 8, 0), (8, 0, 0), (0, 0, 0)])
@pytest.mark.parametrize("offset", [0, 1])
def test_any_strides_zero(target, params, strides, offset):
    distinct = tuple(size if stride else 1 for size, stride in zip((2, 24, 24), strides, strict=True))
    x, other = np.broadcast_to(integers(distinct) + 3, (2, 24, 24)).astype(BF16), integers((2, 24, 24))
    layout = strided(*strides, offset=offset)
    target.check_product(x, other, (layout, ROWS), params=params)
    target.check_product(other, x, (ROWS, layout), params=params)


@pytest.mark.parametrize("stride", [0, 1, 3, 2**40 + 1])
def test_any_strides_on_an_axis_of_size_one(target, stride):
    row, column = strided(stride, 1), strided(1, stride)
    target.check_product((1, 24), (24, 8), (row, ROWS), row)
    target.check_product((8, 24), (24, 1), (ROWS, column), column)
    target.check_product((8, 1), (1, 8), (column, row))
    target.check_product((1, 8, 24), (24, 8), (strided(stride, 24, 1), ROWS), strided(stride, 8, 1))


@pytest.mark.parametrize("hop", [1, 8])
def test_rows_that_overlap_as_a_sliding_window_does(target, hop):
    windows = np.lib.stride_tricks.sliding_window_view(integers((200,)), 32)[::hop]
    target.check_product(windows, (32, 8), (strided(hop, 1), ROWS))


@on("torch_simulator", "torch_cpu", "torch_gpu")
@pytest.mark.parametrize("which", range(3))
def test_lazy_views_negative(target, which):
    values = [*operands(8, 16, 24, F16), integers((8, 16), F16)]
    tensors = [target.input(x) for x in values]
    values[which], tensors[which] = -values[which], tensors[which]._neg_view()
    target.check(gs.gemm(*tensors), product(*values[:2]) + values[2])


@on("torch_cpu")
def test_lazy_views_conjugate(target):
    a = target.torch.tensor([[1 + 2j, 3j], [2, 1 - 1j]])
    assert target.torch.equal(gs.matmul(a.conj(), a), a.conj().resolve_conj() @ a)


@everywhere
def test_overlap_with_both_operands(target):
    size = 135 if target.simulator else 999
    values = integers((size, size), F16)
    a = target.updated(values, DENSE)
    target.check(gs.matmul(a, a, out=a), product(values, values))


@everywhere
@cases("start", {"same": 80, "before": 8, "after": 152, "one_row": 215, "touching": 216})
def test_overlap_in_part(target, start):
    expected, b = integers((352, 136), F16), integers((136, 136), F16)
    buffer = target.updated(expected, DENSE)
    gs.matmul(buffer[80:216], target.input(b), out=buffer[start : start + 136], params=PERSISTENT)
    expected[start : start + 136] = product(expected[80:216], b)
    target.check(buffer, expected)


@both_kernels
@cases("part", {"itself": lambda c: c, "transposed": lambda c: c.T, "first_row": lambda c: c[0]})
@cases("layout", {"rows": ROWS, "columns": COLUMNS, "misaligned": MISALIGNED})
def test_overlap_with_an_epilogues_array(target, params, part, layout):
    target.simulate(multiprocessors=2)
    (a, b), c = operands(72, 72, 16), integers((72, 72), F32)
    out = target.updated(c, layout)
    closed_over = part(out)
    gs.matmul(target.input(a), target.input(b), out=out, epilogue=lambda x: x + closed_over, params=params)
    target.check(out, product(a, b) + part(c))


@on("simulator", "numpy", "cupy_gpu")
def test_overlap_with_a_reversed_view(target):
    values = integers((72, 72), F16)
    a = target.updated(values)
    target.check(gs.gemm(a, a, a[::-1], out=a[:, ::-1]), product(values, values) + values[::-1])


@everywhere
def test_the_guards_show_a_write_past_the_edge(target):
    out = target.output((8, 8))
    [(buffer, (_, strides, start))] = target.guarded
    wider = target.view(buffer, (8, 9), strides, start)
    gs.matmul(*map(target.input, operands(8, 9, 16)), out=wider)
    with pytest.raises(AssertionError, match="written outside out"):
        target.result(out)
