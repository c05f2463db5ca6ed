"""Each cell of the table in docs/combinations.md: the right result, by the launches that the cell names."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.codebooks import coded
from support.layouts import Layout
from support.numbers import BF16, F32, integers, product
from support.quantized import quantized

import gemmsmith as gs
from gemmsmith.lang import E4M3

PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
M, K, OFFSETS = 72, 256, np.array([30, 72], np.int32)
ALIGNED = Layout(grain=16, gap=16)
PINS = {"Dense": {"split": 1}, "Split-K": {"split": 2}, "Widths": {"split": 1}, "sm_80": {"split": 1}}
PRODUCT_KERNEL = re.compile("persistent|ping_pong|split_k|grouped|sparse|mma|portable|streaming")


class Product:
    """A column's plain product `x @ w.T`, which a row's function then changes."""

    def __init__(self, target, column):
        self.target, self.column, self.is_grouped = target, column, column == "Grouped"
        if column == "sm_80":
            if target.on_gpu:
                pytest.skip("the GPU is a Hopper")
            target.simulator = target.enter_context(gs.simulate("sm_80"))
        widths = (128, 64) if column == "Widths" else (128,)
        self.shapes = [(*OFFSETS.shape, n, K) if self.is_grouped else (n, K) for n in widths]
        self.dtype, self.keywords, self.pins = BF16, {"out_dtype": F32}, {}
        self.left = self.right = self.plain
        self.factor, self.accumulators = 1, 1  # of the plain operands; for each result
        self.times = lambda x, w: [product(x, w.T)]
        self.epilogue = self.reference = lambda acc: acc
        self.arrays = lambda n: []  # that the epilogue takes after its accumulators

    def plain(self, shape, seed=0):
        """Return an operand, and its values."""
        values = (integers(shape, F32, seed) * self.factor).astype(self.dtype)
        if self.column != ("Sparse A" if shape[0] == M else "Sparse B"):
            return self.target.input(values, ALIGNED), values
        values[:32, 64:128] = values[32:64, :32] = 0
        return gs.BlockSparse.from_dense(self.target.input(values), block=(32, 32)), values

    def check(self):
        target, count = self.target, self.accumulators
        a, x = self.left((M, K))
        bs, ws = zip(*(self.right(shape, i) for shape in self.shapes for i in range(count)), strict=True)
        bs = tuple(b.swapaxes(-1, -2) if hasattr(b, "swapaxes") else b.T for b in bs)
        arrays = [self.arrays(shape[-2]) for shape in self.shapes]
        placed = [[target.input(y, ALIGNED) for y in own] for own in arrays]

        def epilogue(*accs):
            each = len(accs) // len(placed)
            found = [self.epilogue(*accs[i * each :][:each], *own) for i, own in enumerate(placed)]
            return tuple(found)

        pins = self.pins | PINS.get(self.column, {})
        keywords = {"epilogue": epilogue, "params": gs.Params(**pins) if pins else None, **self.keywords}
        self.launches = target.simulator.launches if target.simulator else []
        self.launches.clear()
        if self.is_grouped:
            results = gs.grouped_matmul(a, bs, target.input(OFFSETS), **keywords)
        else:
            results = gs.matmul(a, bs, **keywords)
        for i, (result, own) in enumerate(zip(results, arrays, strict=True)):
            accs = [acc for w in ws[i * count :][:count] for acc in self._accumulators(x, w)]
            target.check(result, self.reference(*accs, *own))

    def _accumulators(self, x, w):
        if not self.is_grouped:
            return self.times(x, w)
        groups = map(self.times, np.split(x, OFFSETS[:-1]), w)
        return [np.concatenate(parts) for parts in zip(*groups, strict=True)]

    def finish(self, epilogue, reference=None):
        self.epilogue, self.reference = epilogue, reference or epilogue

    def way(self):
        """Return the cell that describes the launches."""
        names = [x.name for x in self.launches]
        first = next(i for i, name in enumerate(names) if PRODUCT_KERNEL.search(name))
        kernel = re.search("portable" if self.column == "sm_80" else r"(?<!wg)mma|portable", names[first])
        word = "copy" if first else "passes" if len(names) > 1 else "fused"
        return f"{word}, `{kernel[0]}`" if kernel else word


def bias_and_residual(p):
    p.arrays = lambda n: [integers((n,)), integers((M, n))]
    p.finish(lambda acc, bias, residual: gs.relu(acc + bias) + residual)


def gated(p):
    p.accumulators = 2
    p.finish(lambda gate, up: gs.relu(gate) * up)


def reduced(axis):
    def row(p):
        p.finish(lambda acc: gs.sum(acc, axis=axis), lambda acc: acc.sum(axis=axis))
        if p.column == "Dense":  # or one block would span the axis, as it does only in small products
            p.pins |= {"kernel": "persistent", "block_m": 64, "block_n": 64}

    return row


def result_of(dtype):
    def row(p):
        p.keywords["out_dtype"] = dtype
        p.finish(lambda acc: gs.clip(acc, -16, 16))

    return row


def operands_of(dtype, **keywords):
    def row(p):
        p.dtype = np.dtype(dtype)
        p.keywords |= keywords

    return row


def scaled_by_blocks(p):
    p.dtype, (*stack, n, _) = E4M3, p.shapes[0]
    of_x, of_w = np.abs(integers((M, K // 128), F32)) + 1, np.full((*stack, K // 128, -(-n // 128)), 0.5, F32)
    p.keywords |= {"scale_a": p.target.input(of_x), "scale_b": p.target.input(of_w)}
    p.left = lambda shape: (p.plain(shape)[0], p.plain(shape)[1].astype(F32) * of_x.repeat(128, axis=1) / 2)


def codebook(p):
    def right(shape, seed):
        book, (values, scales) = coded(p.target, (np.prod(shape[:-1]), K), 4, 128)
        return book, (values * scales).reshape(shape)

    p.right, p.pins["pack"] = right, False


def quantized_weight(kind):
    def row(p):
        p.right, p.pins["pack"] = lambda shape, seed: quantized(p.target, kind, shape, seed=seed), False

    return row


def fp8_activations(p):
    def right(shape, seed):
        codes, scales = integers(shape, E4M3), np.ones((*shape[:-2], 1, K // 128), F32)
        arrays = map(p.target.input, (codes, scales))
        return gs.QuantizedWeight("fp8", *arrays, block=(128, 128), activations="fp8"), codes

    p.right, p.factor = right, 224  # so that each block's largest activation is fp8's, and its scale is 1


def transformed(side):
    def row(p):
        p.keywords[f"transform_{side}"], p.pins["pack"] = lambda x: x * x, False
        p.times = lambda x, w: [product(x * x, w.T) if side == "a" else product(x, (w * w).T)]

    return row


def gathered(p):
    values, index = integers((50, K)), (np.arange(M, dtype=np.int32) * 7) % 50
    p.left = lambda shape: (gs.gather(p.target.input(values, ALIGNED), p.target.input(index)), values[index])
    p.pins["pack"] = False


def laid_out(p):
    values = integers((M + K,))
    p.left = lambda shape: (
        gs.Layout(p.target.input(values), shape, lambda i, j: i + j),
        values[np.add.outer(np.arange(M), np.arange(K))],
    )


def unaligned(p):
    p.left = lambda shape: (p.target.input(integers(shape), Layout(offset=1)), integers(shape))


def max_plus(p):
    p.keywords["operator"] = gs.MAX_PLUS
    p.times = lambda x, w: [(x.astype(F32)[:, None] + w.astype(F32)).max(axis=-1)]


def mma_operator(p):
    p.keywords["operator"] = gs.MmaOperator(lambda a, b, mma: (mma(a, b), mma(abs(a), abs(b))))
    p.times = lambda x, w: [product(x, w.T), product(abs(x), abs(w).T)]
    p.finish(lambda total, bound: total + 2 * bound)


def complex_operands(p):
    p.dtype, p.keywords["out_dtype"] = np.dtype(np.complex64), None
    p.times = lambda x, w: [x @ w.T]
    p.finish(lambda acc: acc * 1j)


def negate(fragment):
    for values in fragment.values:
        values[:] = [-x for x in values]


def tile_epilogue(p):
    p.keywords["tile_epilogue"], p.reference = gs.TileEpilogue(negate), lambda acc: -acc


def split_into_halves(p):
    """The planner would leave so small a product to the portable kernel."""
    operands_of(F32, precision="split")(p)
    p.pins = {
        "kernel": "mma" if p.column == "sm_80" else "split_k" if p.column == "Split-K" else "persistent"
    }


ROWS = {
    "Bias, activation and residual": bias_and_residual,
    "Two right operands that the epilogue mixes": gated,
    "Sum of each row": reduced(-1),
    "Sum of each column": reduced(-2),
    "Tile epilogue": tile_epilogue,
    "fp8 result": result_of(E4M3),
    "int8 result": result_of(np.int8),
    "fp8 operands": operands_of(E4M3),
    "fp8 with scales by blocks": scaled_by_blocks,
    "int8 operands": operands_of(np.int8),
    "fp32 operands": operands_of(F32),
    "fp32 as tf32": operands_of(F32, precision="tf32"),
    "fp32 split into fp16": split_into_halves,
    "Complex operands": complex_operands,
    "Codebook as B": codebook,
    "int4 weight": quantized_weight("int4"),
    "fp8 weight": quantized_weight("fp8"),
    "fp8 weight and activations": fp8_activations,
    "mxfp4 weight": quantized_weight("mxfp4"),
    "Transform of A": transformed("a"),
    "Transform of B": transformed("b"),
    "Gathered rows of A": gathered,
    "Layout as A": laid_out,
    "Unaligned A": unaligned,
    "Semiring": max_plus,
    "MmaOperator": mma_operator,
    "`max_sms`": operands_of(BF16, max_sms=4),
    "`batch_invariant`": operands_of(BF16, batch_invariant=True),
}


def read_table():
    """Return each cell by its row and column, which may be links."""
    text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", PAGE.read_text(encoding="utf-8"))
    lines = re.search(r"^\| Feature \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    (_, *columns), _, *rows = ([x.strip() for x in line.strip("|").split("|")] for line in lines)
    return {(row, column): x for row, *cells in rows for column, x in zip(columns, cells, strict=True)}


TABLE = read_table()
# The first tier takes one cell of each row, and moves along the columns.
CELLS = [
    pytest.param(*cell, marks=[pytest.mark.exhaustive] * (i % 8 != 0))
    for i, cell in enumerate(TABLE)
    if TABLE[cell]
]


def test_the_table_has_every_row():
    assert list(dict.fromkeys(row for row, _ in TABLE)) == list(ROWS)


@pytest.mark.parametrize(("row", "column"), CELLS)
def test_a_cell(target, row, column):
    p = Product(target, column)
    ROWS[row](p)
    if TABLE[row, column] == "refused":
        with pytest.raises((TypeError, ValueError)):
            p.check()
        assert not getattr(p, "launches", [])
    else:
        p.check()
        assert target.on_gpu or p.way() == TABLE[row, column]
