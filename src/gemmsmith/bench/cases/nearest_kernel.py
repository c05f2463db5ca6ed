# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The nearest centre to each point, fused in Triton, as a peer. Importing this needs Triton."""

import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"block_m": block_m, "block_n": block_n}, num_warps=warps, num_stages=3)
    for block_m, block_n, warps in ((128, 64, 4), (128, 128, 8), (256, 64, 8))
]


@triton.autotune(_CONFIGS, key=["m", "n", "k"])
@triton.jit
def nearest(
    points,
    centres,
    half_norms,
    labels,
    m,
    n,
    k: tl.constexpr,
    block_k: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
):
    """Keep a tile of points and their running minima, and walk over the centres. One tile holds all of K."""
    rows, ks = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m), tl.arange(0, block_k)
    x = tl.load(
        points + rows[:, None] * k + ks[None, :], mask=(rows < m)[:, None] & (ks < k)[None, :], other=0.0
    )
    best, label = tl.full((block_m,), float("inf"), tl.float32), tl.zeros((block_m,), tl.int32)
    for first in range(0, n, block_n):
        columns = first + tl.arange(0, block_n)
        inside = (ks < k)[:, None] & (columns < n)[None, :]
        c = tl.load(centres + columns[None, :] * k + ks[:, None], mask=inside, other=0.0)
        norms = tl.load(half_norms + columns, mask=columns < n, other=float("inf"))
        least, place = tl.min(norms[None, :] - tl.dot(x, c), axis=1, return_indices=True)
        label = tl.where(least < best, first + place, label)
        best = tl.minimum(least, best)
    tl.store(labels + rows, label, mask=rows < m)
