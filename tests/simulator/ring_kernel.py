"""A small, complete Hopper product, in which a test can plant one fault by name."""

from dataclasses import dataclass

import numpy as np
from simulator.harness import Mapped, run

from gemmsmith import lang
from gemmsmith.lang import BF16, U64, loop, otherwise, when

STAGES = 2
PATCH_BYTES = 16 * 32  # a warp's 16 x 16 values on their way out


@dataclass(frozen=True)
class Product:
    """C = A @ B.T. A block makes a tile of C, and a cluster's blocks share their tile of B."""

    block_n: int = 64
    consumers: int = 1
    cluster: int = 1
    swizzle: int = 128
    a_k_major: bool = True
    b_k_major: bool = True
    dtype: np.dtype = BF16
    fault: str = ""

    @property
    def width(self):
        """Of a box, in elements. It is also a step of K."""
        return self.swizzle // 2

    @property
    def a_bytes(self):
        return 64 * self.consumers * self.swizzle

    def __call__(self, a, b, c, steps, tiles_n):
        stage_bytes = self.a_bytes + self.block_n * self.swizzle
        pitch = -(-stage_bytes // 1024) * 1024
        stages = lang.shared(STAGES * pitch, align=1024)
        patches = lang.shared(4 * self.consumers * PATCH_BYTES, align=128)
        filled, drained = lang.shared(STAGES, U64), lang.shared(STAGES, U64)
        thread, warp, block = lang.thread_index(), lang.warp_index(), lang.block_index()
        rank, tile = block % self.cluster, block // self.cluster
        row = (tile // tiles_n * self.cluster + rank) * 64 * self.consumers
        col = tile % tiles_n * self.block_n

        with when(thread < STAGES):
            lang.barrier_init(filled + thread, 1)
            lang.barrier_init(drained + thread, self.consumers * self.cluster)
            if self.fault != "no init fence":
                lang.fence_barrier_init()
        lang.sync_block()
        if self.fault != "no cluster sync":
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()

        with when(warp < 4):
            if self.consumers > 1:
                lang.release_registers(40)
            with when(thread == 0):
                if self.fault != "no grid wait":
                    lang.wait_for_previous_kernel()
                for step in loop(0, steps):
                    slot = step % STAGES
                    if self.fault != "no drained wait":
                        lang.barrier_wait(drained + slot, (step // STAGES + 1) % 2)
                    lang.barrier_arrive_expect(
                        filled + slot, stage_bytes + 16 * (self.fault == "extra bytes")
                    )
                    self.fetch(a, b, stages + slot * pitch, filled + slot, row, col, step * self.width, rank)
                lang.wait_for_previous_kernel()
        with otherwise():
            if self.consumers > 1:
                lang.claim_registers(240 if self.fault == "greedy" else 232)
            acc = lang.Registers.filled(self.block_n // 2, np.nan)
            for step in loop(0, steps):
                slot = step % STAGES
                if self.fault != "no filled wait":
                    lang.barrier_wait(filled + slot, step // STAGES % 2)
                self.multiply(acc, stages + slot * pitch, warp // 4 - 1, step)
                lang.wgmma_wait(2 if self.fault == "early release" else 1)
                with when((step > 0) & (thread % 128 < self.cluster)):
                    lang.barrier_arrive_in(thread % 128, drained + (step - 1) % STAGES)
            lang.wgmma_wait(int(self.fault == "no mma wait"), *([] if self.fault == "unnamed" else [acc]))
            self.store(acc, c, patches + (warp - 4) * PATCH_BYTES, row + (warp - 4) * 16, col, thread % 32)
        if self.fault != "early exit":
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()

    def fetch(self, a, b, stage, done, row, col, depth, rank):
        if self.a_k_major:
            lang.tma_load(stage, a, (row, depth), done)
        else:
            for first in range(0, 64 * self.consumers, self.width):
                lang.tma_load(stage + first * self.swizzle, a, (depth, row + first), done)
        share = rank * self.b_box[0]
        for first in [0] if self.b_k_major else range(0, self.block_n, self.width):
            to = stage + self.a_bytes + (first + share) * self.swizzle
            corner = (col + share, depth) if self.b_k_major else (depth + share, col + first)
            if self.cluster == 1:
                lang.tma_load(to, b, corner, done)
            else:
                lang.tma_multicast(to, b, corner, done, 2**self.cluster - 1)

    @property
    def b_box(self):
        return (self.block_n if self.b_k_major else self.width) // self.cluster, self.width

    def multiply(self, acc, stage, consumer, step):
        def descriptor(start, k_major, depth):
            return lang.matrix_descriptor(
                start + depth * (2 if k_major else self.swizzle),
                leading=self.width * self.swizzle,
                stride=8 * self.swizzle,
                swizzle=64 if self.fault == "wrong swizzle" else self.swizzle,
            )

        if self.fault != "no mma fence":
            lang.wgmma_fence()
        forms = {"a_k_major": self.a_k_major, "b_k_major": self.b_k_major}
        for depth in range(0, self.width, 16):
            a = descriptor(stage + consumer * 64 * self.swizzle, self.a_k_major, depth)
            b = descriptor(stage + self.a_bytes, self.b_k_major, depth)
            lang.wgmma(acc, a, b, self.dtype, accumulate=True if depth else step > 0, **forms)
        lang.wgmma_commit()

    def store(self, acc, c, patch, row, col, lane):
        for first in range(0, self.block_n, 16):
            sums = [acc[min(first // 2 + i, len(acc) - 1)] for i in range(8)]
            pairs = [lang.round_pair(*sums[i : i + 2], self.dtype) for i in range(0, 8, 2)]
            if self.fault != "no store wait":
                with when(lane == 0):
                    lang.tma_wait_read(0)
            if self.fault != "no warp sync":
                lang.sync_warp()
            lang.store_matrices(patch + lane % 16 * 32 + lane // 16 * 16, pairs)
            if self.fault != "no proxy fence":
                lang.fence_async_proxy()
            lang.sync_warp()
            with when(lang.elect_one()):
                lang.tma_store(c, (row, col + first), patch)
                lang.tma_commit()
        if self.fault != "no last wait":
            lang.tma_wait_read(0)


def multiply(p, m, n, k):
    """The simulated product of small integers, the true one, and the launch's record."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, k)).astype(p.dtype) for rows in (m, n))
    c = np.full((m, -(-n // 8) * 8), np.nan, p.dtype)[:, :n]
    tiles_m, tiles_n = -(-m // (64 * p.consumers * p.cluster)), -(-n // p.block_n)
    record = run(
        p,
        threads=128 * (1 + p.consumers),
        blocks=tiles_m * tiles_n * p.cluster,
        cluster=p.cluster,
        a=Mapped(
            a if p.a_k_major else a.T.copy(),
            (64 * p.consumers if p.a_k_major else p.width, p.width),
            p.swizzle,
        ),
        b=Mapped(b if p.b_k_major else b.T.copy(), p.b_box, p.swizzle),
        c=Mapped(c, (16, 16)),
        steps=np.int32(-(-k // p.width)),
        tiles_n=np.int32(tiles_n),
    )
    return c, (a.astype(np.float32) @ b.astype(np.float32).T).astype(p.dtype), record
