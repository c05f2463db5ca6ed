"""Division by a multiplier and a shift."""

import numpy as np

from gemmsmith import lang
from gemmsmith.arrays import library_of
from gemmsmith.backends import cuda
from gemmsmith.backends.interface import Launch, Region
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import I32

LARGEST = 2**31 - 1
NEAR_POWERS = sorted({min(2**bits + step, LARGEST) for bits in range(1, 32) for step in (-1, 0, 1)})


def hard_dividends(divisor):
    """The error grows with the dividend, and shows first just below a multiple."""
    top = LARGEST // divisor * divisor
    return [0, 1, divisor - 1, divisor, top - 1, top, LARGEST - 1, LARGEST]


def test_the_multiplier_fits_32_bits_and_is_close_enough():
    random = np.random.default_rng(0).integers(1, LARGEST, 2000).tolist()
    for divisor in (*range(1, 2000), *NEAR_POWERS, *random):
        arguments = Divisor.arguments("d", divisor)
        multiplier, shift = arguments["d_multiplier"], arguments["d_shift"]
        assert multiplier < 2**32
        assert all(x * multiplier >> shift == x // divisor for x in hard_dividends(divisor)), divisor


def divide(args):
    table, lane = args.pointer("table", I32), lang.thread_index()
    divisor = Divisor.declare(args, "divisor")
    lang.wait_for_previous_kernel()
    table[lane], table[lane + 32] = divisor.divide(table[lane])


def test_a_kernel_gets_the_quotient_and_the_remainder(target):
    program = lang.trace(divide, "divide", threads=32)
    backend = target.simulator or cuda.gpu(0)
    for divisor in (*NEAR_POWERS, 641, 1_000_003):
        dividends = np.resize(np.array(hard_dividends(divisor), I32), 64)
        table = target.input(dividends)
        arguments = {"table": Region(0, I32, (64,), (1,)), **Divisor.arguments("divisor", divisor)}
        _, address, _ = library_of(type(table)).inspect(table)
        backend.bind([Launch(program, 1, arguments)])([address], 0)
        target.check(table, np.concatenate(np.divmod(dividends[:32], divisor)))
