"""The arithmetic of a float64 product by its residues, which is the second Ozaki scheme.

Each row of A and each column of B is scaled by a power of two, and rounded to integers. Their exact product
is found modulo each of some coprime numbers up to 256, by a product of bytes. The Chinese remainder theorem
then gives the whole of it. So the only errors are those of the first rounding, and of the last.
"""

from __future__ import annotations

import math

MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199
PRODUCT = math.prod(MODULI)  # about 2 ** 110
# Each matrix becomes this many matrices of bytes. The last is for the check on the error.
PLANES = len(MODULI) + 1
MOST_K = 2**15  # A sum of this many products of bytes fits in an int32.

# A scaled row's length is at most this and at least half of it. By the Cauchy-Schwarz inequality, an element
# of the product then lies within half of PRODUCT from zero, with room for the roundings.
LENGTH = math.sqrt(0.49 * PRODUCT)

# A row's sum of squares must be zero or lie between these. Its scale and the results are then normal numbers.
LEAST_SQUARES, MOST_SQUARES = 2.0**-800, 2.0**800
LEAST_SQUARE = 2.0**-1000  # the least square that is counted for a nonzero value, since it might underflow

LEAST_MAGNITUDE_SUM = 60_000  # see `magnitude_unit`


def magnitude_unit(k: int) -> float:
    """Return the unit in which the scaled values' magnitudes are rounded down to bytes.

    The product of those bytes is a lower bound on |A| @ |B|. Where it reaches LEAST_MAGNITUDE_SUM, the error
    of rounding to integers is under K * 2 ** -53 of |A| @ |B|. That error is at most half of the sum of the
    magnitudes in the row and in the column, plus K / 4.
    """
    error = 1.001 * (math.sqrt(k) * LENGTH + k / 4)
    return math.sqrt(error * 2**53 / (k * LEAST_MAGNITUDE_SUM))


def weight(modulus: int) -> int:
    """Return the number that is 1 modulo this modulus, and 0 modulo the others."""
    others = PRODUCT // modulus
    return others * pow(others, -1, modulus)
