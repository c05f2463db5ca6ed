"""A total cross-entropy and its gradients for PyTorch, in three products for each chunk of tokens.

A sum's gradients are known, but for one factor, as soon as a token's logits are. So the forward pass makes
them. The logits' gradient is `softmax - one_hot`, and it is never formed, since that would take another pass:

1. The first product stores `exp(logit - offset)`, with 0 in the target's place, and sums each row. The
   offset is the target's logit, which one dot product gives beforehand.
2. Each row's sum is what makes those exponentials a softmax. It scales the result of the product for x's
   gradient, and the small operand of the product for the weight's.
3. The target's term is one row of the weight, or of x, and is added in float32.

If the exponentials come near overflow, the GPU finds each row's largest logit in another product, and repeats
step 1 with a safe offset. float16 has so little range that it always needs a safe offset.

The last tokens' product for the weight's gradient waits for the backward pass. Its epilogue then also applies
the factor and rounds the gradient, which would otherwise take a pass of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from gemmsmith.api import cross_entropy_epilogues as epilogues
from gemmsmith.api.cross_entropy_epilogues import recorded
from gemmsmith.api.cross_entropy_sizes import tokens_in_chunk
from gemmsmith.api.kernel_launch import launch
from gemmsmith.api.logits import Loss, elementwise, wide_dtype
from gemmsmith.api.products import linear, matmul
from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.params import Params
from gemmsmith.formats.gathers import gather
from gemmsmith.frontends.torch.flops import register_formula
from gemmsmith.kernels import round_up
from gemmsmith.kernels.copies import target_rows
from gemmsmith.planner.recipes import IfFlagged, Preferred
from gemmsmith.runtime.context import current

_ROW_BLOCKS = 1024  # which take the tokens in turn
_IF_FLAGGED: Any = IfFlagged()
_FOR_LOGITS: Any = Preferred(Params(group=10))  # A band is then a whole chunk, so the weight is read once.
_FOR_X: Any = Preferred(Params(kernel="persistent"))  # Stream-K's scratch would add to the peak memory.


class InChunks(NamedTuple):
    """The limits of `LossSizes.chunk_limits`."""

    most: int
    most_last: int

    def forward(self, loss: Loss, wanted: Sequence[bool]) -> Any:
        register_formula(torch.ops.gemmsmith.cross_entropy, _flops)
        return torch.ops.gemmsmith.cross_entropy(*loss, *self, list(wanted))

    def backward(self, loss: Loss, wanted: Sequence[bool], kept: list[Any], cotangent: Any) -> list[Any]:
        """Each float32 gradient leaves `kept` as it is rounded, which makes room for the next."""
        last = None, (kept[-2][:, : loss.class_count].T, kept[-1]), None
        return [
            _finished(kept.pop(0), cotangent, x, y) if flag else None
            for x, y, flag in zip(loss, last, wanted, strict=False)
        ]


def _last_tokens(tokens: int, most: int) -> Any:
    return torch.sym_min(most, tokens // 2)


def _finished(gradient: Any, factor: Any, like: Any, last: tuple[Any, Any] | None) -> Any:
    """Add the product of the `last` two matrices to a gradient, multiply it by `factor`, and round it."""
    if not last and isinstance(gradient, FunctionalTensor):  # the compiler can fuse this with its reader
        return torch.where(gradient == 0, 0, gradient * factor).to(like.dtype)
    function = recorded(
        epilogues.final_gradient, earlier=gradient, factor=factor, boost=_boost(like) if last else 1
    )
    if last:
        return matmul(*last, epilogue=function, out_dtype=like.dtype)
    return elementwise(gradient, function, out_dtype=like.dtype)


def _boost(x: Any) -> float:
    """Return an extra factor on x in the product for the weight's gradient, against underflow."""
    return 2.0**12 if x.dtype == torch.float16 else 1


class _Tokens(NamedTuple):
    """The arrays that have a row for each token."""

    x: Any
    classes: Any
    is_counted: Any
    weights: Any
    logits: Any  # the targets' logits, before the soft cap
    offsets: Any
    losses: Any
    target_slopes: Any  # the gradients of those logits
    scales: Any  # which turn the exponentials into the other logits' gradients
    x_gradient: Any


class _Chunks:
    """Computes one call's total loss and gradients, one chunk of tokens at a time."""

    def __init__(self, loss: Loss, wanted: list[bool]) -> None:
        self.loss, (x, weight, bias, target), wide = loss, loss[:4], wide_dtype(loss.x)
        self.elementwise, self.boost = partial(elementwise, x), _boost(x)
        x_gradient, self.weight_gradient, self.bias_gradient = self.gradients = [
            y.new_empty(y.shape, dtype=wide) if flag else None
            for y, flag in zip((x, weight, bias), wanted, strict=True)
        ]
        dots = self.elementwise(
            recorded(epilogues.row_dots, x=x, rows=gather(weight, target)), out_dtype=wide
        )
        given = {"bias": None if bias is None else gather(bias[:, None], target), **loss.targets((-1, 1))}
        values = recorded(
            epilogues.token_values, dots=dots, smoothing=loss.smoothing, softcap=loss.softcap, **given
        )
        columns = self.elementwise(values, out_dtype=(torch.int32, torch.bool, wide, wide, wide))
        self.tokens = _Tokens._make((x, *columns, *map(torch.empty_like, [dots] * 3), x_gradient))
        # Smoothing takes each class's share from the logits' gradient, which is a matrix of rank one.
        self.shares = self.whole_share = self.shared_rows = self.counted_x = None
        if share := loss.smoothing / loss.class_count:
            shares = x.new_ones(len(weight), dtype=wide) if loss.class_weights is None else loss.class_weights
            self.shares = shares * share
            self.whole_share = self.shares.sum()
            self.shared_rows = matmul(shares.to(x.dtype), weight, out_dtype=wide) * share
            self.counted_x = matmul(self.tokens.is_counted[:, 0].to(x.dtype), x, out_dtype=wide)

    def run(self, most: int, most_last: int) -> list[Any]:
        """Return the total, the gradients, and the two matrices whose product the weight's still lacks."""
        loss, tokens = self.loss, len(self.loss.x)
        count = tokens - _last_tokens(tokens, most_last)
        size = tokens_in_chunk(count, loss.class_count, most, is_all=count == tokens)
        for start in range(0, count, size):
            self.add_chunk(start, _for_exponentials(loss, min(size, count - start)))
        last = _for_last_chunk(loss, tokens - count)
        if count < tokens:
            self.add_chunk(count, *last)
        if self.bias_gradient is not None and self.shares is not None:
            self.bias_gradient -= self.shares * self.tokens.is_counted.sum()
        return [self.tokens.losses.sum(), *(y for y in self.gradients if y is not None), *last]

    def add_chunk(self, start: int, memory: Any, scaled_x: Any = None) -> None:
        """`memory` takes the exponentials. The last chunk fills `scaled_x` too, and skips a product."""
        chunk = _Tokens(*[y if y is None else y[start : start + len(memory)] for y in self.tokens])
        exponentials, pairs = memory[:, : self.loss.class_count], []
        given = {"logits": chunk.logits, "is_counted": chunk.is_counted, "weights": chunk.weights}
        given |= self.exponentials(chunk, exponentials)
        rows = recorded(
            epilogues.row_results, **given, softcap=self.loss.softcap, whole_share=self.whole_share
        )
        self.elementwise(rows, out=(chunk.losses, chunk.target_slopes, chunk.scales))
        if self.weight_gradient is not None:
            out = _room_for_x(chunk) if scaled_x is None else scaled_x
            function = recorded(epilogues.scaled_rows, x=chunk.x, scales=chunk.scales, boost=self.boost)
            self.elementwise(function, out=out)
            if scaled_x is None:
                self.add_weight_gradient(exponentials, out, is_first=not start)
            pairs.append((self.weight_gradient, chunk.x))
        if chunk.x_gradient is not None:
            self.write_x_gradient(chunk, exponentials)
        if (out := self.bias_gradient) is not None:
            added = recorded(epilogues.running_sum, boost=self.boost, earlier=out if start else None)
            matmul((chunk.scales[:, 0] * self.boost).to(chunk.x.dtype), exponentials, epilogue=added, out=out)
            pairs.append((out[:, None], chunk.x.new_ones(len(memory), 1)))
        if pairs:
            _add_target_rows(chunk, pairs)

    def exponentials(self, chunk: _Tokens, out: Any) -> dict[str, Any]:
        """Fill `out`, and return the rows' offsets and sums as the keywords of `row_results`."""
        product, offsets = partial(linear, chunk.x, self.loss.weight), chunk.offsets
        sums, smoothed, others, other_sums = offsets.new_empty(4, round_up(len(out), 4), 1)[:, : len(out)]
        logit = {"bias": self.loss.bias, "softcap": self.loss.softcap}
        if out.dtype == torch.float16:
            product(epilogue=recorded(epilogues.safe_offsets, **logit), out=others)
            offsets = torch.where(chunk.is_counted, others, math.inf)
        given = {"offsets": offsets, "classes": chunk.classes, **logit}
        outs = (out, sums) if self.shares is None else (out, sums, smoothed)
        product(
            epilogue=recorded(epilogues.exponentials, **given, shares=self.shares),
            out=outs,
            params=_FOR_LOGITS,
        )
        found = {"offsets": offsets, "sums": sums, "smoothed": None if self.shares is None else smoothed}
        if out.dtype == torch.float16:
            return found
        is_needed = self.elementwise(recorded(epilogues.any_unsafe, sums=sums[:, 0]), out_dtype=torch.int32)
        if out.is_cpu and not is_needed:
            return found
        product(
            epilogue=recorded(epilogues.safe_offsets, is_needed=is_needed, **logit),
            out=others,
            params=_IF_FLAGGED,
        )
        again = recorded(epilogues.safe_exponentials, is_needed=is_needed, sums=sums, others=others, **given)
        product(epilogue=again, out=(out, other_sums), params=_IF_FLAGGED)
        return found | {"other_offsets": others, "other_sums": other_sums}

    def add_weight_gradient(self, exponentials: Any, scaled_x: Any, *, is_first: bool) -> None:
        given = {"earlier": None if is_first else self.weight_gradient}
        if is_first and self.shares is not None:
            given |= {"shares": self.shares[:, None], "counted_x": self.counted_x}
        added = recorded(epilogues.running_sum, boost=self.boost, **given)
        matmul(exponentials.T, scaled_x, epilogue=added, out=self.weight_gradient)

    def write_x_gradient(self, chunk: _Tokens, exponentials: Any) -> None:
        weight, out = self.loss.weight, chunk.x_gradient
        given = {"target_rows": gather(weight, chunk.classes[:, 0]), "target_slopes": chunk.target_slopes}
        given |= {
            "smoothing": self.shared_rows,
            "is_counted": None if self.shares is None else chunk.is_counted,
        }
        finish = recorded(epilogues.x_gradient, scales=chunk.scales, **given)
        matmul(exponentials, weight, epilogue=finish, out=out, params=_FOR_X)


def _for_exponentials(loss: Loss, tokens: int) -> Any:
    """Return a new matrix whose rows are padded, so that each starts at a line of the cache."""
    return loss.x.new_empty(tokens, round_up(loss.class_count, 64))


def _for_last_chunk(loss: Loss, tokens: int) -> tuple[Any, Any]:
    return _for_exponentials(loss, tokens), loss.x.new_empty(tokens, loss.x.shape[1])


def _room_for_x(chunk: _Tokens) -> Any:
    """Return memory for a matrix like x. That of x's gradient is free until its product runs."""
    if chunk.x_gradient is None:
        return chunk.x.new_empty(chunk.x.shape)
    return chunk.x_gradient.view(-1).view(chunk.x.dtype)[: chunk.x.numel()].view(chunk.x.shape)


def _add_target_rows(chunk: _Tokens, pairs: list[tuple[Any, Any]]) -> None:
    """For each gradient and its x, add the tokens' rows of x, times their slopes, to their targets' rows."""
    classes, slopes = chunk.classes[:, 0], chunk.target_slopes
    if classes.is_cpu and current.get().simulator is None:
        for out, x in pairs:
            out.index_add_(0, classes, x * slopes)
        return
    count = len(classes)
    function = recorded(
        epilogues.lists_by_class,
        classes=chunk.classes.expand(count, count),
        is_counted=chunk.is_counted,
        others=classes,
        are_counted=chunk.is_counted[:, 0],
    )
    firsts, links, lengths = elementwise(chunk.x, function, out_dtype=(torch.int32,) * 3)
    for out, x in pairs:
        sizes = {"tokens": count, "width": x.shape[1], "down": x.stride(0), "across": x.stride(1)}
        add = _row_adder(x.dtype, out.dtype, min(_ROW_BLOCKS, 1 << count.bit_length()))
        add(
            x=x, out=out, scales=slopes, classes=classes, firsts=firsts, links=links, lengths=lengths, **sizes
        )


@cache
def _row_adder(x_dtype: Any, dtype: Any, blocks: int) -> Callable[..., None]:
    kernel = partial(target_rows.add_target_rows, numpy_dtype(x_dtype), numpy_dtype(dtype))
    return launch(update_wrapper(kernel, kernel.func), blocks=blocks, threads=target_rows.THREADS)


def _kernel(*arguments: Any) -> list[Any]:
    *fields, most, most_last, wanted = arguments
    with torch.no_grad(), torch._C._DisableAutocast():
        return _Chunks(Loss(*fields), wanted).run(most, most_last)


def _on_shapes(*arguments: Any) -> list[Any]:
    *fields, _, most_last, wanted = arguments
    loss = Loss(*fields)
    shapes = [(), *(x.shape for x, flag in zip(fields, wanted, strict=False) if flag)]
    last = _for_last_chunk(loss, _last_tokens(loss.x.shape[0], most_last))
    return [*(loss.x.new_empty(shape, dtype=wide_dtype(loss.x)) for shape in shapes), *last]


def _flops(x: Any, weight: Any, *arguments: Any, **_: Any) -> int:
    most_last, wanted = arguments[-2:]
    return int(
        2 * weight.numel() * (x.shape[0] * (1 + sum(wanted[:2])) - _last_tokens(x.shape[0], most_last))
    )


_LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")
_LIBRARY.define(
    "cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? target_weights, "
    "Tensor? class_weights, int ignored, float smoothing, float? softcap, int most, int most_last, "
    "bool[] wanted) -> Tensor[]"
)
_LIBRARY.impl("cross_entropy", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::cross_entropy", _on_shapes, lib=_LIBRARY)
