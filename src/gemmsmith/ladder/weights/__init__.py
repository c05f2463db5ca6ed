"""fp16 with 16 rows of A, as in a language model's decoding, where smaller weights mean a faster product."""

from dataclasses import replace

from gemmsmith.ladder import ampere

FAMILY = replace(
    ampere.FAMILY,
    name="weights",
    rows=16,
    parents={"dense": None, "block_sparse": "dense", "codebook": "dense"},
)
