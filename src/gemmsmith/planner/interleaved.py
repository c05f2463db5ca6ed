"""Two stacks of experts that are the even and the odd columns of one, as gpt-oss keeps its gate and up.

TMA can't skip elements within a row. So Hopper's kernel multiplies the whole stack, and its epilogue takes
the accumulators apart. A plan knows no addresses, so it assumes that stacks which lie like that are such a
pair. Each launch checks that they are.
"""

from __future__ import annotations

from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.formats.groups import Groups
from gemmsmith.kernels.batches import fits_tma


def interleaved_pair(problem: Problem) -> tuple[Matrix, Matrix] | None:
    """Return a grouped product's two stacks, if the second may start one element after the first."""
    stacks = [x.storage.arrays[0] for x in problem.bs if x.storage and isinstance(x.storage.format, Groups)]
    if len(stacks) != 2 or problem.transforms[1] or any(x.indexing for x in stacks):
        return None
    even, odd = stacks
    alternates = even.strides == odd.strides and even.strides[-1] == odd.alignment == odd.dtype.itemsize == 2
    return (even, odd) if alternates and fits_tma(whole_stack(even)) else None


def whole_stack(even: Matrix) -> Matrix:
    return even.viewed((*even.shape[:-1], 2 * even.cols), (*even.strides[:-1], 1))
