"""tensordot and transpose. With einsum, they are what `opt_einsum` asks of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from gemmsmith.api.einsum import einsum
from gemmsmith.api.keywords import documented
from gemmsmith.api.namespaces import without_lists


@documented
def tensordot(a: Any, b: Any, axes: Any = 2, **keywords: Any) -> Any:
    """Return `np.tensordot(a, b, axes)`. It takes `einsum`'s keywords."""
    if list in (type(a), type(b)):
        a, b = without_lists((a, b))
    ranks = len(a.shape), len(b.shape)
    of_a, of_b = axes if hasattr(axes, "__len__") else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, ranks[0]), normalize_axis_tuple(of_b, ranks[1])
    if [a.shape[i] for i in of_a] != [b.shape[i] for i in of_b]:
        raise ValueError(
            f"the axes {of_a} of a {tuple(a.shape)} and {of_b} of b {tuple(b.shape)} must have the same sizes"
        )
    right = [of_a[of_b.index(i)] if i in of_b else ranks[0] + i for i in range(ranks[1])]
    return einsum(a, list(range(ranks[0])), b, right, **keywords)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Return a view of an array with its axes in that order, or by default reversed."""
    order = tuple(reversed(range(x.ndim)) if axes is None else axes)
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)
