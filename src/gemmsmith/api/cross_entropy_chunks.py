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
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from gemmsmith.api import cross_entropy_epilogues as epilogues
from gemmsmith.api.cross_entropy_epilogues import recorded
from gemmsmith.api.logits import Loss, each_loss
from gemmsmith.api.products import linear, matmul
from gemmsmith.core.params import Params
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.frontends.torch.flops import register_formula
from gemmsmith.frontends.torch.transforms import is_transformed
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.planner.conditions import IfFlagged

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_FEW_ELEMENTS = 2**24  # Logits or a weight with this few elements aren't worth saving memory on.
# The number of tokens in a chunk. With fewer, adding to the weight's gradient takes longer than its product.
_TOKENS = 2048
# With fewer tokens in all, a fourth product is faster than keeping a large gradient in float32.
_LEAST_TOKENS = 2048
# With fewer multiply-adds than this, a product takes a GPU less time than the small kernels here do.
_LEAST_TERMS = 2**36
# The limit on the sum of a row's exponentials, which keeps its reciprocal far from underflow.
_MOST_SUM = math.exp(50)
_FLOAT16_BOOST = 2.0**12  # an extra factor on x in the product for the weight's gradient
_BY_ROWS = Params(group=4)  # Adding to the weight's gradient is 3% quicker in this order, on an H200.
_IF_FLAGGED: Any = IfFlagged()


def suits(loss: Loss, chunk_size: int | None) -> bool:
    """Return whether the forward pass can make this loss's gradients, and whether that is quicker."""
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
    if not (is_alike and x.numel()):
        return False
    is_small = x.is_cuda and x.shape[0] * weight.numel() < _LEAST_TERMS
    return bool(chunk_size) or not (is_small or (is_large and x.shape[0] < _LEAST_TOKENS))


def total(loss: Loss, chunk_size: int | None) -> Any:
    """Return the sum of the tokens' losses."""
    x, weight = (y.to(_dtype(y)) for y in loss[:2])
    return _Total.apply(x, weight, *loss[2:], chunk_size)


def _dtype(x: Any) -> Any:
    """Return the type in which a tensor is multiplied, after any autocast."""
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
    if isinstance(gradient, FunctionalTensor):  # the compiler can fuse this with whatever reads it
        return torch.where(gradient == 0, 0, gradient * factor).to(dtype)
    return _elementwise(recorded(epilogues.final_gradient, gradient=gradient, factor=factor), out_dtype=dtype)


def _elementwise(function: Any, **keywords: Any) -> Any:
    """Run a function in one kernel, as the epilogue of a product with no K and its first array's shape."""
    like = function.arrays[0]
    a, b = like.new_empty((*like.shape[:-1], 0)), like.new_empty((0, like.shape[-1]))
    return matmul(a, b, epilogue=function, **keywords)


def _chunk_size(tokens: int, classes: int, features: int) -> int:
    """Return the number of tokens in a chunk.

    A chunk's exponentials take as much memory as the weight, or up to four times as much if the weight has
    few features.
    """
    if tokens * classes <= _FEW_ELEMENTS:
        return tokens
    most = max(features, min(_TOKENS, 4 * features), _FEW_ELEMENTS // classes)
    return round_up(ceil_div(tokens, max(2, ceil_div(tokens, most))), 128)


class _Tokens(NamedTuple):
    """The arrays that have a row for each token."""

    x: Any
    classes: Any
    is_counted: Any
    weights: Any
    target_rows: Any  # the weight's row for each target
    logits: Any  # the targets' logits, before the soft cap
    offsets: Any
    losses: Any
    target_slopes: Any  # the gradients of those logits
    x_gradient: Any


class _Chunks:
    """Computes one call's total loss and gradients, one chunk of tokens at a time."""

    def __init__(self, loss: Loss, wanted: list[bool]) -> None:
        self.loss, (x, weight, bias), wide = loss, loss[:3], loss.target_weights.dtype
        self.gradients = [
            y.new_empty(y.shape, dtype=wide) if flag else None
            for y, flag in zip((x, weight, bias), wanted, strict=True)
        ]
        self.boost = _FLOAT16_BOOST if x.dtype == torch.float16 else 1
        classes, is_counted, weights = (
            y[:, None] for y in (loss.classes.int(), loss.is_counted, loss.target_weights)
        )
        rows = weight.index_select(0, loss.classes)
        logits = _elementwise(recorded(epilogues.row_dots, x=x, rows=rows), out_dtype=wide)
        logits = logits if bias is None else logits + bias[loss.classes, None]
        offsets = _elementwise(
            recorded(epilogues.first_offsets, logits=logits, is_counted=is_counted, softcap=loss.softcap)
        )
        results = torch.empty_like(logits), torch.empty_like(logits), self.gradients[0]
        self.tokens = _Tokens(x, classes, is_counted, weights, rows, logits, offsets, *results)
        # Smoothing takes each class's share from the logits' gradient, which is a matrix of rank one.
        self.shares = self.whole_share = self.shared_rows = self.counted_x = None
        if loss.smoothing:
            shares = x.new_ones(len(weight), dtype=wide) if loss.class_weights is None else loss.class_weights
            self.shares = shares * loss.smoothing
            self.whole_share = self.shares.sum()
            self.shared_rows = matmul(shares.to(x.dtype), weight, out_dtype=wide) * loss.smoothing
            self.counted_x = matmul(loss.is_counted.to(x.dtype), x, out_dtype=wide)

    def run(self, size: int) -> list[Any]:
        loss, tokens, (_, of_weight, of_bias) = self.loss, self.tokens, self.gradients
        count, classes = len(loss.x), len(loss.weight)
        buffer = loss.x.new_empty(min(size, count), round_up(classes, 64))[:, :classes]
        for start in range(0, count, size):
            chunk = _Tokens(*[y if y is None else y[start : start + size] for y in tokens])
            self.add_chunk(chunk, buffer[: count - start], is_first=not start)
        del buffer
        if of_weight is not None:
            terms = recorded(epilogues.scaled_rows, x=loss.x, scales=tokens.target_slopes)
            _add_rows(of_weight, loss.classes, _elementwise(terms, out_dtype=of_weight.dtype))
        if of_bias is not None:
            _add_rows(of_bias, loss.classes, tokens.target_slopes[:, 0])
            if self.shares is not None:
                of_bias -= self.shares * loss.is_counted.sum()
        return [tokens.losses.sum(), *(y for y in self.gradients if y is not None)]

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
        product(epilogue=recorded(epilogues.exponentials, **given, shares=self.shares), out=outs)
        found = {"offsets": offsets, "sums": sums, "smoothed": None if self.shares is None else smoothed}
        if out.dtype == torch.float16:
            return found
        is_safe = sums <= _MOST_SUM
        is_needed = ~is_safe.all()
        if out.is_cpu and not is_needed:
            return found
        product(
            epilogue=recorded(epilogues.safe_offsets, is_needed=is_needed, **logit),
            out=others,
            params=_IF_FLAGGED,
        )
        again = recorded(
            epilogues.safe_exponentials, is_needed=is_needed, is_safe=is_safe, others=others, **given
        )
        product(epilogue=again, out=(out, other_sums), params=_IF_FLAGGED)
        return found | {"is_safe": is_safe, "other_offsets": others, "other_sums": other_sums}

    def add_chunk(self, chunk: _Tokens, exponentials: Any, *, is_first: bool) -> None:
        (_, of_weight, of_bias), boost, scales = self.gradients, self.boost, torch.empty_like(chunk.logits)
        rows = recorded(
            epilogues.row_results,
            logits=chunk.logits,
            is_counted=chunk.is_counted,
            weights=chunk.weights,
            softcap=self.loss.softcap,
            whole_share=self.whole_share,
            **self.exponentials(chunk, exponentials),
        )
        _elementwise(rows, out=(chunk.losses, chunk.target_slopes, scales))
        if chunk.x_gradient is not None:
            finish = recorded(
                epilogues.x_gradient,
                scales=scales,
                target_rows=chunk.target_rows,
                target_slopes=chunk.target_slopes,
                is_counted=None if self.shares is None else chunk.is_counted,
                smoothing=self.shared_rows,
            )
            matmul(exponentials, self.loss.weight, epilogue=finish, out=chunk.x_gradient)
        if of_weight is not None:
            scaled = _elementwise(recorded(epilogues.scaled_rows, x=chunk.x, scales=scales, boost=boost))
            start = {"earlier": None if is_first else of_weight}
            if is_first and self.shares is not None:
                start |= {"shares": self.shares[:, None], "counted_x": self.counted_x}
            matmul(
                exponentials.T,
                scaled,
                epilogue=recorded(epilogues.running_sum, boost=boost, **start),
                out=of_weight,
                params=_BY_ROWS,
            )
        if of_bias is not None:
            added = recorded(epilogues.running_sum, boost=boost, earlier=None if is_first else of_bias)
            matmul((scales[:, 0] * boost).to(chunk.x.dtype), exponentials, epilogue=added, out=of_bias)


def _add_rows(array: Any, indices: Any, rows: Any) -> None:
    """Add `rows` to `array[indices]` with the PyTorch function that is deterministic on this device."""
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
    "cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor classes, Tensor is_counted, "
    "Tensor target_weights, Tensor? class_weights, float smoothing, float? softcap, int? chunk_size, "
    "bool[] wanted) -> Tensor[]"
)
_LIBRARY.impl("cross_entropy", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::cross_entropy", _on_shapes, lib=_LIBRARY)
