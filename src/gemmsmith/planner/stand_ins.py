"""The Hopper kernels that run while a product's best kernel compiles, and give the same bits.

An element's bits depend on where K is cut and on the order in which the parts are added. Within a part, every
kernel gives the tensor cores the same values of K in the same order, whatever its tile. So a product needs
one stand-in that doesn't split K, and one whose split is an argument.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import lru_cache

from gemmsmith.backends.device import Device
from gemmsmith.kernels.sm90.schedulers.split_k import SplitK
from gemmsmith.planner.candidates import Candidate, Form, build, fewest_layers
from gemmsmith.planner.menu import TileConfig
from gemmsmith.planner.search import Search

_TILES = (128, 128), (64, 64)  # the first that fits


def kind_of(candidate: Candidate, parts: int, search: Search) -> tuple[bool, bool]:
    """Return the swap that a candidate's stand-in has, and whether it splits K."""
    swap_matters = search.problem.precision == "halves"  # it orders their products
    swap = bool(candidate.params.swap) if swap_matters else next(iter(search.forms))
    return swap, parts * (candidate.params.split or 1) > 1


def stand_in_for(candidate: Candidate, search: Search) -> Candidate | None:
    swap, splits = kind_of(candidate, 1, search)
    cluster_k = candidate.kernel.scheduler.split if splits else None
    found = _built(search.forms[swap], swap, cluster_k, search.device)
    return found if found and candidate.kernel.tiling.block_k % found.kernel.tiling.block_k == 0 else None


@lru_cache(maxsize=1024)
def _built(form: Form, swap: bool, cluster_k: int | None, device: Device) -> Candidate | None:
    for tile in _TILES:
        with contextlib.suppress(ValueError):
            config = TileConfig("split_k" if cluster_k else "persistent", *tile, split=cluster_k or 1)
            params, kernel = build(config, swap, None, form, device)
            if form.codes:  # the shortest K tile divides every other
                kernel = replace(kernel, tiling=replace(kernel.tiling, layers=fewest_layers(form.codes)))
            scheduler = SplitK(cluster_k, any_split=True) if cluster_k else kernel.scheduler
            return Candidate(params, replace(kernel, scheduler=scheduler, blocks_per_multiprocessor=1))
    return None
