"""A total cross-entropy and its gradients for PyTorch, in three products for each chunk of tokens.

A sum's gradients are known, but for one factor, as soon as a token's logits are. So the forward pass makes
them. The logits' gradient is `softmax - one_hot`, and it is never formed, since that would take another pass:

1. The first product stores `exp(logit - offset)`, with 0 in the target's place, and sums each row. The
   offset is the target's logit, which one dot product gives beforehand.
2. Each row's sum is what makes those exponentials a softmax. It scales the result of the product for x's
   gradient, and the small operand of the product for the weight's.
3. The target's term is one row of the weight, or of x, and is added in float32.

If the exponentials come near overflow, the GPU finds each row's logsumexp in another product, and repeats
step 1 with a safe offset. float16 has so little range that it always needs that offset.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from gemmsmith.api.logits import Loss, capped, each_loss
from gemmsmith.api.products import linear, matmul
from gemmsmith.expression import functions as fn
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.frontends.torch.flops import register_formula
from gemmsmith.frontends.torch.transforms import is_transformed
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.planner.conditions import IfFlagged

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_FEW_ELEMENTS = 2**24  # of logits or of a weight. Their memory isn't worth saving.
_TOKENS = 2048  # in a chunk. With fewer, adding to the weight's gradient takes longer than its product.
_LEAST_TOKENS = 1024  # With fewer in all, a fourth product is quicker than a large gradient in float32.
_MOST_SUM = math.exp(50)  # of a row's exponentials. Its reciprocal then stays far from underflow.
_HEADROOM = 10.0  # A safe offset lies this far below the logsumexp, so that float16's whole range is used.
_FLOAT16_BOOST = 2.0**12  # of x, as it is scaled for the weight's gradient
_IF_FLAGGED: Any = IfFlagged()


def suits(loss: Loss) -> bool:
    tensors = [x for x in loss if isinstance(x, torch.Tensor)]
    if not isinstance(loss.weight, torch.Tensor) or any(type(x) not in _PLAIN_TYPES for x in tensors):
        return False
    if not wants_gradient(tensors) or is_transformed(tensors) or torch.compiler.is_exporting():
        return False
    if loss.weight.ndim != 2 or loss.target_weights.requires_grad or (loss.smoothing and loss.softcap):
        return False
    x, weight = loss.x, loss.weight
    is_large = weight.requires_grad and weight.numel() > _FEW_ELEMENTS
    is_alike = _dtype(x) == _dtype(weight) and x.dtype in _DTYPES and len({y.device for y in tensors}) == 1
    return bool(is_alike and x.numel() and (x.shape[0] >= _LEAST_TOKENS or not is_large))


def total(loss: Loss, chunk_size: int | None) -> Any:
    """Return the sum of the tokens' losses."""
    x, weight = (y.to(_dtype(y)) for y in loss[:2])
    return _Total.apply(x, weight, *loss[2:], chunk_size)


def _dtype(x: Any) -> Any:
    """Return the type in which autocast has a tensor multiplied."""
    is_cast = not x.is_meta and x.dtype in _DTYPES[:3] and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


class _Total(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *fields, chunk_size = arguments
        loss, wanted = Loss(*fields), list(ctx.needs_input_grad[:3])
        register_formula(torch.ops.gemmsmith.cross_entropy, _flops)
        found, *gradients = torch.ops.gemmsmith.cross_entropy(*loss, chunk_size, wanted)
        ctx.save_for_backward(*loss[:-2], *gradients)
        ctx.settings = loss[-2:]
        return found

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(Loss._fields) - len(ctx.settings)
        loss, places = Loss(*saved[:count], *ctx.settings), [i for i in range(3) if ctx.needs_input_grad[i]]
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled():  # a second derivative must see how the gradients were made
                # These are views, so that a weight from which x was made gets only its own share.
                views = {Loss._fields[i]: saved[i].view_as(saved[i]) for i in places}
                again = each_loss(loss._replace(**views)).sum()
                found = torch.autograd.grad(again, list(views.values()), cotangent, create_graph=True)
            else:
                found = [
                    _scaled(x, cotangent, saved[i].dtype) for i, x in zip(places, saved[count:], strict=True)
                ]
        by_place = dict(zip(places, found, strict=True))
        return tuple([by_place.get(i) for i in range(len(loss) + 1)])


def _scaled(gradient: Any, factor: Any, dtype: Any) -> Any:
    """Zeros stay zeros, since the factor of a mean of no tokens is infinite."""
    return _elementwise(
        lambda: fn.where(_traced(gradient) == 0, 0, _traced(gradient) * factor), gradient, out_dtype=dtype
    )


def _traced(x: Any) -> Any:
    """Return a tensor as a traced value, so that arithmetic on it runs in our kernel."""
    return fn.cast(x, torch.promote_types(x.dtype, torch.float32))


def _elementwise(function: Callable[[], Any], like: Any, **keywords: Any) -> Any:
    """Run a function in one kernel, as the epilogue of a product with no K and the shape of `like`."""
    a, b = like.new_empty((*like.shape[:-1], 0)), like.new_empty((0, like.shape[-1]))
    return matmul(a, b, epilogue=lambda _: function(), **keywords)


def _exp(x: Any) -> Any:
    return np.exp2(x * math.log2(math.e))  # it takes half the instructions of `exp`


def _chunk_size(tokens: int, classes: int, depth: int) -> int:
    """A chunk's exponentials take as much memory as the weight, or up to four times that of a narrow one."""
    if tokens * classes <= _FEW_ELEMENTS:
        return tokens
    most = max(depth, min(_TOKENS, 4 * depth), _FEW_ELEMENTS // classes)
    return round_up(ceil_div(tokens, max(2, ceil_div(tokens, most))), 128)


class _Chunks:
    """The work of one call. Every array with a value for each token is a column."""

    def __init__(self, loss: Loss, wanted: list[bool]) -> None:
        self.loss, (x, weight, bias) = loss, loss[:3]
        self.wide = wide = loss.target_weights.dtype
        self.gradients = [
            y.new_empty(y.shape, dtype=wide) if flag else None
            for y, flag in zip((x, weight, bias), wanted, strict=True)
        ]
        self.classes, self.counts, self.weights = (
            y[:, None] for y in (loss.classes.int(), loss.counts, loss.target_weights)
        )
        self.target_rows = weight.index_select(0, loss.classes)
        dots = _elementwise(
            lambda: fn.sum(_traced(x) * self.target_rows, axis=-1, keepdims=True), x, out_dtype=wide
        )
        self.uncapped = dots if bias is None else dots + bias[loss.classes, None]  # the targets' logits
        # A token that is ignored has an infinite offset, so all its exponentials are 0.
        self.offsets = _elementwise(
            lambda: fn.where(self.counts, capped(_traced(self.uncapped), loss.softcap)[0], math.inf), dots
        )
        self.losses, self.target_slopes = torch.empty_like(dots), torch.empty_like(dots)
        if loss.smoothing:
            shares = x.new_ones(len(weight), dtype=wide) if loss.class_weights is None else loss.class_weights
            self.shares = shares * loss.smoothing
            self.whole_share = self.shares.sum()
            # Smoothing takes each class's share from the logits' gradient, which is a matrix of rank one.
            self.from_x = (
                matmul(shares.to(x.dtype), weight, epilogue=lambda acc: acc * loss.smoothing, out_dtype=wide)
                if wanted[0]
                else None
            )
            self.counted_x = matmul(loss.counts.to(x.dtype), x, out_dtype=wide) if wanted[1] else None

    def run(self, size: int) -> list[Any]:
        (x, weight), (_, of_weight, of_bias) = self.loss[:2], self.gradients
        buffer = x.new_empty(min(size, len(x)), round_up(len(weight), 64))[:, : len(weight)]
        for start in range(0, len(x), size):
            self.add_chunk(slice(start, start + size), buffer[: len(x) - start])
        del buffer
        if of_weight is not None:
            _add_rows(
                of_weight,
                self.loss.classes,
                _elementwise(lambda: _traced(x) * self.target_slopes, x, out_dtype=self.wide),
            )
        if of_bias is not None:
            _add_rows(of_bias, self.loss.classes, self.target_slopes[:, 0])
            if self.loss.smoothing:
                of_bias -= self.shares * self.counts.sum()
        return [self.losses.sum(), *(y for y in self.gradients if y is not None)]

    def logits(self, rows: slice, function: Callable[[Any, Any], Any], **keywords: Any) -> Any:
        """Run the first product. `function` takes a logit, and the slope of its soft cap."""
        x, weight, bias = self.loss[:3]
        return linear(
            x[rows], weight, bias, epilogue=lambda acc: function(*capped(acc, self.loss.softcap)), **keywords
        )

    def exponentials(self, rows: slice, out: Any) -> tuple[Callable[[], tuple[Any, Any]], Any]:
        """Fill `out`. Return a function that traces a row's offset and sum, and the smoothing's sums."""
        classes, offsets, is_smoothed = self.classes[rows], self.offsets[rows], bool(self.loss.smoothing)
        sums, safe_sums, smoothed = offsets.new_empty(3, round_up(len(out), 4), 1)[:, : len(out)]

        def store(offset: Callable[[], Any], into: Any, **keywords: Any) -> None:
            def stored(z: Any, slope: Any) -> tuple[Any, ...]:
                e = fn.where(fn.column() == classes, 0, _exp(z - offset()))
                totals = [e, z * self.shares] if has_shares else [e]
                return e if slope is None else e * slope, *(fn.sum(y, axis=-1, keepdims=True) for y in totals)

            has_shares = is_smoothed and not keywords
            self.logits(rows, stored, out=(out, into, smoothed)[: 2 + has_shares], **keywords)

        def safe_offsets(logit: Callable[[Any], Any], **keywords: Any) -> Any:
            return self.logits(
                rows,
                lambda z, _: fn.logsumexp(logit(z) - _HEADROOM, axis=-1, keepdims=True),
                out_dtype=self.wide,
                **keywords,
            )

        if out.dtype == torch.float16:
            offsets = torch.where(self.counts[rows], safe_offsets(lambda z: z), math.inf)
        store(lambda: offsets, sums)
        if out.dtype == torch.float16:
            return lambda: (_traced(offsets), _traced(sums)), smoothed
        is_safe = sums <= _MOST_SUM
        is_needed = ~is_safe.all()
        if out.is_cpu and not is_needed:
            return lambda: (_traced(offsets), _traced(sums)), smoothed
        # The first boolean array that each of these epilogues reads is the flag.
        safe = safe_offsets(lambda z: fn.where(is_needed, z, 0), params=_IF_FLAGGED)
        store(
            lambda: fn.where(fn.where(is_needed, is_safe, True), offsets, safe), safe_sums, params=_IF_FLAGGED
        )
        return lambda: (fn.where(is_safe, offsets, safe), fn.where(is_safe, sums, safe_sums)), smoothed

    def row_scales(self, rows: slice, out: Any) -> Any:
        """Fill `out` with the exponentials, and return what makes each row the gradient of its logits."""
        offsets_and_sums, smoothed = self.exponentials(rows, out)
        counts, weights, uncapped, loss = (
            self.counts[rows],
            self.weights[rows],
            self.uncapped[rows],
            self.loss,
        )

        def of_row() -> tuple[Any, ...]:
            (offset, others), (z, slope) = offsets_and_sums(), capped(_traced(uncapped), loss.softcap)
            own = fn.exp(z - offset)
            surprise = fn.log1p(others + fn.expm1(z - offset)) + (
                offset - z
            )  # minus the log of its probability
            found, scale, of_target = weights * surprise, weights / (others + own), -others * weights
            if loss.smoothing:
                found += (surprise + z) * self.whole_share - smoothed
                scale += self.whole_share / (others + own)
                of_target += own * self.whole_share
            of_target /= others + own
            values = found, of_target if slope is None else of_target * slope, scale
            return tuple([fn.where(counts, y, 0) for y in values])

        outs = self.losses[rows], self.target_slopes[rows], torch.empty_like(uncapped)
        return _elementwise(of_row, uncapped, out=outs)[-1]

    def add_chunk(self, rows: slice, exponentials: Any) -> None:
        loss, scales = self.loss, self.row_scales(rows, exponentials)
        x, (of_x, of_weight, of_bias) = loss.x[rows], self.gradients
        boost = _FLOAT16_BOOST if x.dtype == torch.float16 else 1
        if of_x is not None:
            target_rows, target_slopes, counts = (
                self.target_rows[rows],
                self.target_slopes[rows],
                self.counts[rows],
            )

            def finish(acc: Any) -> Any:
                acc = acc * scales + _traced(target_rows) * target_slopes
                return acc - fn.where(counts, self.from_x, 0) if loss.smoothing else acc

            matmul(exponentials, loss.weight, epilogue=finish, out=of_x[rows])

        def added_to(earlier: Any, is_smoothed: bool) -> Callable[[Any], Any]:
            def add(acc: Any) -> Any:
                acc = acc if boost == 1 else acc * (1 / boost)
                if rows.start:
                    return acc + earlier
                return acc - _traced(self.shares[:, None]) * self.counted_x if is_smoothed else acc

            return add

        if of_weight is not None:
            scaled = _elementwise(lambda: _traced(scales) * boost * x, x)
            matmul(exponentials.T, scaled, epilogue=added_to(of_weight, bool(loss.smoothing)), out=of_weight)
        if of_bias is not None:
            scaled = (scales[:, 0] * boost).to(x.dtype)
            matmul(scaled, exponentials, epilogue=added_to(of_bias, False), out=of_bias)


def _add_rows(array: Any, indices: Any, rows: Any) -> None:
    """Each of PyTorch's two functions adds in a fixed order on one kind of device, and not on the other."""
    if array.is_cpu:
        array.index_add_(0, indices, rows)
    else:
        array.index_put_((indices,), rows, accumulate=True)


def _kernel(*arguments: Any) -> list[Any]:
    *fields, chunk_size, wanted = arguments
    loss = Loss(*fields)
    with torch.no_grad(), torch._C._DisableAutocast():
        return _Chunks(loss, wanted).run(chunk_size or _chunk_size(len(loss.x), *loss.weight.shape))


def _on_shapes(*arguments: Any) -> list[Any]:
    like, wanted = Loss(*arguments[:-2]).target_weights, arguments[-1]
    return [
        like.new_empty(()),
        *(like.new_empty(x.shape) for x, flag in zip(arguments, wanted, strict=False) if flag),
    ]


def _flops(x: Any, weight: Any, *arguments: Any, **_: Any) -> int:
    return int(2 * x.shape[0] * weight.numel() * (1 + sum(arguments[-1][:2])))


_LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")
_LIBRARY.define(
    "cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor classes, Tensor counts, "
    "Tensor target_weights, Tensor? class_weights, float smoothing, float? softcap, int? chunk_size, "
    "bool[] wanted) -> Tensor[]"
)
_LIBRARY.impl("cross_entropy", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::cross_entropy", _on_shapes, lib=_LIBRARY)
