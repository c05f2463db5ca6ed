"""fp16 on the tensor cores that every NVIDIA GPU since Ampere has. A is [m, k], and B is stored [n, k]."""

from gemmsmith.ladder.step import Family
from gemmsmith.lang import F16

FAMILY = Family(
    name="ampere",
    dtype=F16,
    tensor_cores=True,
    needs="an NVIDIA GPU of sm_80 or later",
    runs_on=lambda device: device.architecture.startswith("sm_") and int(device.architecture[3:]) >= 80,
    headline_size=8192,
    parents={
        "mma": None,
        "async_copies": "mma",
        "pipeline": "async_copies",
        "early_fragments": "pipeline",
        "large_tiles": "early_fragments",
        "staged_output": "large_tiles",
    },
)
