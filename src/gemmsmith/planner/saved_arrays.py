"""Keep the cost model's larger results in the disk cache, so that a later process starts sooner."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np

from gemmsmith.backends import cache, sources
from gemmsmith.lang.deferred import spec_of
from gemmsmith.lang.types import Array


def saved(compute: Callable[[], Array], *inputs: object) -> Array:
    """Return `compute()`, which must depend only on the inputs and on the package's source."""
    if not ((spec := spec_of(inputs)) and (digest := sources.digest())):
        return compute()
    if content := cache.read(key := f"planner\n{digest}\n{spec.hex()}"):
        found: Array = np.load(io.BytesIO(content))
        return found
    np.save(file := io.BytesIO(), found := compute())
    if sources.are_unchanged():
        cache.write(key, file.getvalue())
    return found
