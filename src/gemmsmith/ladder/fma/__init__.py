"""fp32 by plain fused multiply-adds, on any GPU. A is [m, k], B is [k, n], and all three are row-major."""

from gemmsmith.ladder.step import Family
from gemmsmith.lang import F32

FAMILY = Family(
    name="fma",
    dtype=F32,
    tensor_cores=False,
    needs="any GPU",
    runs_on=lambda device: True,
    headline_size=4096,
    parents={
        "naive": None,
        "coalesced": "naive",
        "texture": "coalesced",
        "shared_tiles": "coalesced",
        "register_columns": "shared_tiles",
        "register_tiles": "register_columns",
        "shuffled_stores": "register_tiles",
        "vector_loads": "register_tiles",
        "vector_stores": "vector_loads",
        "padding": "vector_stores",
        "swizzling": "padding",
        "autotuned": "swizzling",
        "warp_tiles": "autotuned",
        "double_buffering": "warp_tiles",
    },
)
