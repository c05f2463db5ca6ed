"""Every choice about a cross-entropy that depends on its sizes. The limits were measured on an H200.

`linear_cross_entropy` chooses between chunks, which take three products, and computing the logits twice.
`convert` and the compiler's pass ask whether it would be quicker than PyTorch's loss, in no more memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gemmsmith.autodiff.reductions import MOST_PIECE_BYTES
from gemmsmith.kernels import ceil_div, round_up

_FEW_ELEMENTS = 2**24  # Logits or a weight with this few elements aren't worth saving memory on.
# The number of tokens in a chunk. With fewer, adding to the weight's gradient takes longer than its product.
_CHUNK_TOKENS = 2560

# Chunks need these sizes.
_LEAST_TOKENS = 2048  # With fewer, a fourth product is quicker than keeping a large gradient in float32.
_LEAST_TERMS = 2**36  # With fewer multiply-adds, a product is quicker than a chunk's small kernels.
_LEAST_CLASSES = 4096  # With fewer, it is quicker than the passes over x.

# Replacing PyTorch's loss needs these.
_LEAST_LOGITS = 2**26  # With fewer, PyTorch's passes over them take less time than our further calls.
_FEATURES_LIKE_PASSES = 768  # The products take as long as those passes if they have this many features.
_MOST_FEATURES_TO_REPEAT = 4096  # With more, computing the logits twice takes longer than the passes.
# Outside a CUDA graph, each chunk takes the host 0.8 ms, and the GPU needs enough work to hide that.
_LEAST_EAGER_WORK = 2**29  # in passes over one logit
_LEAST_COMPILED_TERMS = 5 * 10**11  # Each chunk needs half as many.


class LossSizes(NamedTuple):
    tokens: Any  # may be symbolic
    classes: int
    features: int
    itemsize: int  # of the operands
    learns_weight: bool  # whether the weight needs a gradient
    chunk_size: int | None = None  # as the caller gave it

    @property
    def _weight_elements(self) -> int:
        return self.classes * self.features

    @property
    def _learns_large_weight(self) -> bool:
        return self.learns_weight and self._weight_elements > _FEW_ELEMENTS

    @property
    def is_one_piece(self) -> bool:
        """Whether the logits' gradient is small enough to be held whole."""
        return bool(self.tokens * self.classes * self.itemsize <= MOST_PIECE_BYTES)

    def suits_chunks(self, *, on_gpu: bool = True) -> bool:
        if self.chunk_size:
            return True
        if on_gpu and (self.tokens * self._weight_elements < _LEAST_TERMS or self.classes < _LEAST_CLASSES):
            return False
        return not (self._learns_large_weight and self.tokens < _LEAST_TOKENS)

    def chunk_limits(self) -> tuple[int, int]:
        """Return the most tokens in a chunk, and the most in the last, which waits for the backward pass.

        A chunk's exponentials take a little more memory than the weight, or up to five times as much if the
        weight has few features. Those of the last chunk must leave room for the rounded gradient. With a
        small weight no chunk waits, since a pass rounds its gradient in less time than more launches take.
        """
        least = ceil_div(5 * self.features, 4)
        most = self.chunk_size or max(least, min(_CHUNK_TOKENS, 4 * least), _FEW_ELEMENTS // self.classes)
        has_last = self._learns_large_weight or (self.learns_weight and self.chunk_size)
        return most, max(0, most - self.features) if has_last else 0

    def wins_eagerly(self, *, must_repeat: bool, loss_itemsize: int = 4) -> bool:
        """Eager PyTorch holds three arrays like the logits, in the type that its loss is given."""
        work = self.tokens * self.classes * (1 + self.features / _FEATURES_LIKE_PASSES)
        return work >= _LEAST_EAGER_WORK and self._wins(must_repeat, 3 * loss_itemsize)

    def wins_compiled(self, *, must_repeat: bool, in_cuda_graph: bool) -> bool:
        """Inductor holds one array of logits, and writes their gradient over it."""
        is_long = in_cuda_graph or self.tokens * self._weight_elements >= _LEAST_COMPILED_TERMS
        return is_long and self._wins(must_repeat, self.itemsize)

    def with_long_chunks(self) -> LossSizes:
        """Return these sizes with chunks that keep the GPU busy while the host launches the next."""
        least = _LEAST_COMPILED_TERMS // 2 // max(1, self._weight_elements)
        return self._replace(chunk_size=least) if least > _LEAST_TOKENS else self

    def _wins(self, must_repeat: bool, bytes_per_logit: int) -> bool:
        """`must_repeat` says that the logits are computed twice at any size."""
        if self.tokens * self.classes < _LEAST_LOGITS or 2 * self.tokens < self.features:
            return False
        if (must_repeat or not self.suits_chunks()) and self.features > _MOST_FEATURES_TO_REPEAT:
            return False
        # PyTorch's peak comes in the loss, or later with the gradients of the logits and the weight.
        later = self.itemsize * (self.tokens + self.learns_weight * self.features)
        return bool(self.peak_bytes() <= self.classes * max(self.tokens * bytes_per_logit, later))

    def peak_bytes(self) -> int:
        """Return about the most memory that both passes take, with the gradients."""
        token_bytes, weight_elements = (
            self.classes * self.itemsize,
            self.learns_weight * self._weight_elements,
        )
        rounded, of_x = weight_elements * self.itemsize, 4 * self.tokens * self.features
        if self.suits_chunks():
            most, most_last = self.chunk_limits()
            last = min(most_last, self.tokens // 2)
            forward = tokens_in_chunk(self.tokens - last, self.classes, most, is_all=not last) * token_bytes
            return int(of_x + 4 * weight_elements + max(forward, last * token_bytes + rounded))
        # Larger logits are computed again in pieces, whose gradients of the weight are joined in a copy.
        more = self.tokens * token_bytes if self.is_one_piece else max(rounded, MOST_PIECE_BYTES)
        return int(of_x + rounded + more)


def tokens_in_chunk(tokens: int, classes: int, most: int, *, is_all: bool) -> int:
    """Return the size of even chunks of whole tiles. One chunk never holds all of many logits."""
    count = max(ceil_div(tokens, most), 2 if is_all and tokens * classes > _FEW_ELEMENTS else 1)
    return min(most, round_up(ceil_div(tokens, count), 128))
