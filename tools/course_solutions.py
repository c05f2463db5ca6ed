"""The solutions to the course's exercises. Each replaces some pieces of its step's text."""

SOLUTIONS = {
    "fma.naive": {"block_m: int = choice(32, 8, 16)": "block_m: int = 8"},
    "fma.coalesced": {"thread % p.block_n": "p.block_n - 1 - thread % p.block_n"},
    "fma.texture": {"a.load(g.a.index(top + row, k), g.a.has(top + row, k))": "g.a[top + row, k]"},
    "fma.shared_tiles": {
        "        sync_block()  # or a fast thread overwrites the tiles under a slow one\n": ""
    },
    "fma.register_columns": {"thread_m: int = choice(8, 4, 16)": "thread_m: int = 16"},
    "fma.register_tiles": {
        "block_m: int = choice(128, 64)": "block_m: int = 64",
        "block_n: int = choice(128, 64)": "block_n: int = 64",
        "thread_m: int = choice(8, 4)": "thread_m: int = 4",
        "thread_n: int = choice(8, 4)": "thread_n: int = 4",
    },
    "fma.shuffled_stores": {
        "b = [b_shared[k * p.block_n + col + i] for": (
            "start = col - thread % p.thread_n * (p.thread_n - 1)\n"
            "            b = [b_shared[k * p.block_n + start + i * p.thread_n] for"
        ),
        "transposed([*acc[y]], thread % g.warp_size)": "acc[y]",
    },
    "fma.vector_loads": {"block_k: int = choice(8, 16)": "block_k: int = 16"},
    "fma.vector_stores": {
        "for x in range(0, p.thread_n, 4)": "for x in range(0, p.thread_n, 2)",
        "for i in range(4)]": "for i in range(2)]",
    },
    "fma.padding": {"m + k // 4 * shift": "m"},
    "fma.swizzling": {"n // 32 % 2 * 4": "n // 32 % 2 * 2"},
    "fma.autotuned": {"block_m: int = choice(64, 128, 256)": "block_m: int = 128"},
    "fma.warp_tiles": {
        "lane // 2 % p.lanes_n * 4": "lane // 2 % p.lanes_n * p.thread_n",
        "range(0, warp_n, 4 * p.lanes_n)": "range(0, p.thread_n, 4)",
        "col + x * p.lanes_n": "col + x",
    },
    "fma.double_buffering": {
        "where(k_start + p.block_k < g.k, p.block_k, 0)  # the last step fetches its own tiles again": (
            "p.block_k"
        )
    },
    "ampere.mma": {"warp_m: int = choice(64, 32)": "warp_m: int = 32"},
    "ampere.async_copies": {"(k ^ row * p.block_k // 64 * 8 % p.block_k)": "k"},
    "ampere.pipeline": {"copy_async_wait(p.stages - 2)": "copy_async_wait(p.stages - 1)"},
    "ampere.early_fragments": {"if k == p.block_k - 16:": "if k == 0:"},
    "ampere.large_tiles": {
        "block_m: int = choice(128, 160, 256)": "block_m: int = 256",
        "block_n: int = choice(256, 128)": "block_n: int = 128",
    },
    "ampere.staged_output": {
        "p.warp_n + 8  # which puts the rows that are stored together in different banks": "p.warp_n"
    },
    "hopper.tma_wgmma": {"barrier_wait(filled, turn % 2)": "barrier_wait(filled, 0)"},
    "hopper.pipeline": {"wgmma_wait(1)": "wgmma_wait(2)"},
    "hopper.warp_specialisation": {"turn // p.stages % 2 ^ 1": "turn // p.stages % 2"},
    "hopper.async_store": {"        lang.fence_async_proxy()  # or TMA reads stale bytes\n": ""},
    "hopper.persistent": {"accumulate=k > 0 or step > 0": "accumulate=True"},
    "hopper.direct_store": {"            release(turn - 1)\n            store(": "            store("},
    "hopper.multicast": {
        "cluster_m: int = choice(2, 1)": "cluster_m: int = 1",
        "cluster_n: int = choice(1, 2)": "cluster_n: int = 2",
    },
    "weights.dense": {"    lang.sync_block()\n": ""},
    "weights.block_sparse": {"starts[left // 32] + warp,": "starts[left // 32],"},
    "weights.codebook": {".to(I32) * 32 + lane]": ".to(I32) * 32]"},
}
