"""The sum or the mean of a cross-entropy as one node of PyTorch's autograd.

A large loss runs in chunks, and a small one replays a few launches. Each way has a `forward`, which returns
the total and the tensors to keep, and a `backward`, which gives the gradients of x, the weight and the bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from gemmsmith.api import cross_entropy_epilogues as epilogues
from gemmsmith.api.cross_entropy_chunks import InChunks
from gemmsmith.api.cross_entropy_epilogues import recorded
from gemmsmith.api.cross_entropy_sizes import LossSizes
from gemmsmith.api.logits import TENSORS, Loss, each_loss, total_weight, wide_dtype
from gemmsmith.autodiff.operations import Operations
from gemmsmith.core.call import Call, Options, transposed
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.torch import entry as _registered  # noqa: F401 (it registers the operator)
from gemmsmith.frontends.torch.autograd import as_in_forward_pass, wants_gradient
from gemmsmith.frontends.torch.direct_tape import DirectTape
from gemmsmith.frontends.torch.dispatch import PYTORCH, add_shortcut, with_shortcuts
from gemmsmith.frontends.torch.guards import is_autocasting, mode_count, recognizer
from gemmsmith.frontends.torch.transforms import is_transformed
from gemmsmith.runtime.context import current

_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor))
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


def total(loss: Loss, is_mean: bool, chunk_size: int | None) -> Any:
    """Return the sum or the mean of the tokens' losses, or None if neither way suits this loss."""
    x, weight, tensors = loss.x, loss.weight, [y for y in loss[:TENSORS] if y is not None]
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or is_transformed(tensors) or weight.ndim != 2:
        return None
    dtype, has_learned_weights = _dtype(x), getattr(loss.class_weights, "requires_grad", False)
    if dtype != _dtype(weight) or x.dtype not in _DTYPES or has_learned_weights or not x.numel():
        return None
    classes, features = map(int, weight.shape)
    sizes = LossSizes(x.shape[0], classes, features, dtype.itemsize, weight.requires_grad, chunk_size)
    way: InChunks | _Replayed
    if sizes.suits_chunks(on_gpu=x.is_cuda) and _can_run_in_chunks(loss, tensors):
        way = InChunks(*sizes.chunk_limits())
    elif not mode_count() and dtype != torch.float16 and sizes.is_one_piece:  # float16 could underflow
        way = _Replayed(is_mean)
    else:
        return None
    if x.dtype != dtype or weight.dtype != dtype:
        loss = loss._replace(x=x.to(dtype), weight=weight.to(dtype))
    found = _apply((way, loss), *loss[:3])
    return found / total_weight(loss)[0] if is_mean and type(way) is InChunks else found


def _dtype(x: Any) -> Any:
    """Return the type in which a tensor is multiplied, after any autocast."""
    is_cast = is_autocasting() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast and x.dtype != torch.float64 else x.dtype


def _can_run_in_chunks(loss: Loss, tensors: Sequence[Any]) -> bool:
    is_refused = (loss.smoothing and loss.softcap) or torch.compiler.is_exporting() or torch.jit.is_tracing()
    return wants_gradient(tensors) and len({x.device for x in tensors}) == 1 and not is_refused


class _Total(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Loss], *learned: Any) -> Any:
        way, loss = call
        found, *kept = way.forward(loss, ctx.needs_input_grad[1:])
        ctx.save_for_backward(*loss[:TENSORS], *kept)
        ctx.way, ctx.settings, ctx.context = way, loss[TENSORS:], current.get()
        return found

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        if under_dynamo():  # as in compiled autograd, after an eager forward pass
            return dynamo().call_eagerly(_Total.backward, ctx, cotangent)  # type: ignore[no-any-return]
        kept, wanted = list(ctx.saved_tensors), ctx.needs_input_grad[1:]
        saved, kept = kept[:TENSORS], kept[TENSORS:]
        loss = Loss(*saved, *ctx.settings)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained. The rounded gradients need the room.
        with as_in_forward_pass(ctx.context):
            if not torch.is_grad_enabled():
                return None, *ctx.way.backward(loss, wanted, kept, cotangent)
            # A second derivative must see how the gradients were made. It gets views, so that a weight from
            # which x was made gets only its own share.
            named = zip(Loss._fields, saved, wanted, strict=False)
            views = {name: x.view_as(x) for name, x, flag in named if flag}
            divisor = total_weight(loss) if ctx.way == _Replayed(is_mean=True) else None
            again = each_loss(loss._replace(**views), divisor).sum()
            found = iter(torch.autograd.grad(again, list(views.values()), cotangent, create_graph=True))
            return None, *(next(found) if flag else None for flag in wanted)


# `Function.apply` adds Python of its own, which only tensors from `torch.func` need.
_apply = super(torch.autograd.Function, _Total).apply


class _Replayed(NamedTuple):
    """A small loss waits for the host, so its gradient is written by hand, in the fewest launches."""

    is_mean: bool

    def forward(self, loss: Loss, wanted: Sequence[bool]) -> Any:
        return _replay(_total_of, loss, self.is_mean)

    def backward(self, loss: Loss, wanted: Sequence[bool], kept: list[Any], cotangent: Any) -> Any:
        return _replay(_gradients_of, loss, wanted, cotangent, *kept)


def _replay(function: Any, loss: Loss, setting: Any, *more: Any) -> Any:
    """Return `function(ops, loss, setting, *more)`, from a tape if tensors like these have come before."""
    spec = function, setting, loss[TENSORS:], loss.bias is None, loss.class_weights is None
    tensors = [x for x in (*loss[:TENSORS], *more) if x is not None]
    return _from_tape(spec, tensors, (), (loss, setting, *more))


@with_shortcuts
def _from_tape(key: Any, spec: Any, tensors: list[Any], _: Any, arguments: tuple[Any, ...]) -> Any:
    # A tape identifies tensors by id, so it can't record a call in which one tensor appears twice.
    recognize = key and len(set(map(id, tensors))) == len(tensors) and recognizer(tensors, ())
    with torch._C._DisableAutocast():
        if not recognize:
            return spec[0](Operations(PYTORCH), *arguments)
        found = spec[0](tape := DirectTape(PYTORCH, tensors), *arguments)
    replay = tape.replayer(found)
    add_shortcut(current.get().shortcuts, key, recognize, lambda given, *_: replay(given))
    return found


def _total_of(ops: Operations, loss: Loss, is_mean: bool) -> Any:
    """Return the total, each row's logsumexp, and for a mean its divisor."""
    options, column = Options(wide_dtype(loss.x)), ops.reshape(loss.target, (-1, 1))
    given = {"column": column, "count": loss.class_count, **loss.logit_keywords}
    function = recorded(epilogues.row_reductions, **given)
    reduced = ops.run(Call(loss.x, (transposed(loss.weight),), function, options))
    given = dict(zip(("logsumexp", "own", "weighted"), reduced, strict=False)) | loss.targets()
    function = recorded(
        epilogues.total_loss, is_mean=is_mean, smoothing=loss.smoothing, whole=loss.whole(ops.apply), **given
    )
    a, b = ops.apply(lambda x: (x.new_empty(0), x.new_empty(0, len(x))), reduced[0])
    found, *divisor = ops.run(Call(a, (b,), function, options))
    return found, reduced[0], *divisor


def _gradients_of(
    ops: Operations, loss: Loss, wanted: Sequence[bool], factor: Any, logsumexp: Any, divisor: Any = None
) -> Any:
    given = {"logsumexp": logsumexp, **loss.targets()}
    columns = {name: ops.reshape(y, (-1, 1)) if torch.is_tensor(y) else y for name, y in given.items()}
    scalars = {"factor": factor, "divisor": divisor, "whole": loss.whole(ops.apply)}
    function = recorded(epilogues.logit_gradient, **columns, **scalars, **loss.logit_keywords)
    x, weight, wide, bias_dtype = loss.x, loss.weight, logsumexp.dtype, wanted[2] and loss.bias.dtype
    of_logits = ops.run(Call(x, (transposed(weight),), function, Options(x.dtype)))
    return (
        ops.run(Call(of_logits, (weight,))) if wanted[0] else None,
        ops.run(Call(transposed(of_logits), (x,))) if wanted[1] else None,
        ops.apply(lambda y: y.sum(0, dtype=wide).to(bias_dtype), of_logits) if wanted[2] else None,
    )
