"""Problems that are built with no arrays."""

from gemmsmith.core.problem import ROW_STRIDE, FormatArrays, Matrix, Problem, Result
from gemmsmith.expression import IDENTITY, record
from gemmsmith.formats.coding import Coding
from gemmsmith.lang import BF16, U8

_PLUS = record(lambda acc, x: acc + x, extra=1).expression
_GATED = record(lambda gate, up: gate * up, accumulators=2).expression


def rows(slot, m, n, dtype=BF16):
    return Matrix(slot, dtype, (1, m, n), (0, n, 1))


def dense(m, n, k, dtype=BF16):
    """The slots are a's, b's and out's."""
    weight = Matrix(1, dtype, (1, k, n), (0, 1, k))
    return Problem(rows(0, m, k, dtype), (weight,), Result(rows(2, m, n, dtype), IDENTITY), 8)


def with_residual(m, n, k):
    x = dense(m, n, k)
    return x.with_matrices(x.a, x.bs, Result(x.result.out, _PLUS, (rows(3, m, n),)))


def gated(m, n, k):
    x = dense(m, n, k)
    return x.with_matrices(x.a, (x.b, rows(3, n, k).transposed()), Result(x.result.out, _GATED))


def four_bits(m, n, k):
    codes, scales = Matrix(1, U8, (n, k // 2), (k // 2, 1)), Matrix(4, BF16, (n, k // 128), (k // 128, 1))
    kept = FormatArrays(Coding((n, k), 4, 128), (codes, Matrix(3, BF16, (16,), (1,)), scales))
    x = dense(m, n, k)
    return x.with_matrices(x.a, [Matrix(1, BF16, (1, k, n), (0, 1, ROW_STRIDE), indexing=kept)])
