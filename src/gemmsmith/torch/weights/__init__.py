"""Quantized and sparse matrices as modules, whose tensors PyTorch can move, convert, save and load.

Pickled models name these classes by this package.
"""

from collections.abc import Collection

from gemmsmith.torch.weights.base import Weight
from gemmsmith.torch.weights.coded import CodedWeight
from gemmsmith.torch.weights.packed import PackedWeight
from gemmsmith.torch.weights.sparse import SparseWeight

__all__ = ["CodedWeight", "PackedWeight", "SparseWeight", "Weight", "kind_with"]


def kind_with(names: Collection[str]) -> type[Weight]:
    """Return the class whose parts have these names."""
    for kind in (CodedWeight, PackedWeight, SparseWeight):
        if set(kind.names) == set(names):
            return kind
    raise ValueError(f"no kind of weight has the parts {', '.join(sorted(names))}. Upgrade gemmsmith.")
