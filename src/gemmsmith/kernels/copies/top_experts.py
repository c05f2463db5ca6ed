"""Pick each token's largest logits, and take their softmax. A token has 32 lanes, which hold its logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Program, Value, Var, loop, when, where
from gemmsmith.lang.deferred import defer

LANES = 32  # Lane j keeps choice j, so this is also the most choices.
MOST_EXPERTS = 2048  # whose logits fit in the lanes' registers
_THREADS = 128
_NO_KEY = -(2**63)


def launch(logits: Region, top: int, renormalize: bool, results: list[Region]) -> Launch:
    (tokens, groups), (down, across) = logits.shape, logits.strides
    arguments: dict[str, Argument] = {"logits": logits, "down": down, "across": across, "top": top}
    arguments |= {"tokens": tokens, "groups": groups, "experts": results[0], "weights": results[1]}
    program = _program(logits.dtype, ceil_div(groups, LANES), renormalize)
    return Launch(program, max(1, ceil_div(tokens, _THREADS // LANES)), arguments)


@cache
def _program(dtype: DType, each: int, renormalize: bool) -> Program:
    return defer(partial(top_experts, dtype, each, renormalize), "top_experts", threads=_THREADS)


def _over_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for step in (1, 2, 4, 8, 16):
        x = combine(x, lang.shuffle(x, (lang.thread_index() ^ step) % 64))
    return x


def _ordered(bits: Value) -> Value:
    """Turn a float's bits into an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def _key(logit: Value, expert: Value) -> Value:
    """Return a number that is larger for a larger logit, then for an earlier expert. NaN is largest."""
    bits = where(logit != logit, 2**31 - 1, where(logit == 0, 0, logit.view(I32)))
    return _ordered(bits).to(I64) << 32 | (MOST_EXPERTS - expert).to(I64)


def _logit(key: Value) -> Value:
    return _ordered((key >> 32).to(I32)).view(F32)


def top_experts(dtype: DType, each: int, renormalize: bool, args: Arguments) -> None:
    source, down, across = args.pointer("logits", dtype), args.scalar("down", I64), args.scalar("across", I64)
    tokens, groups, top = (args.scalar(name, I32) for name in ("tokens", "groups", "top"))
    lane, token = (
        lang.thread_index() % LANES,
        lang.block_index() * (_THREADS // LANES) + lang.thread_index() // LANES,
    )
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    experts = [lane + LANES * i for i in range(each)]
    logits = [
        source.load(down * token + across * x, (token < tokens) & (x < groups)).to(F32) for x in experts
    ]
    keys = [where(x < groups, _key(logit, x), _NO_KEY) for logit, x in zip(logits, experts, strict=True)]
    last = Var(first := _over_lanes(reduce(lang.maximum, keys), lang.maximum))
    own = Var(first)
    for choice in loop(1, top, unroll=1):
        rest = reduce(lang.maximum, [where(key < last, key, _NO_KEY) for key in keys])
        last.set(_over_lanes(rest, lang.maximum))
        own.set(where(lane == choice, last, own))

    def term(logit: Value, counts: Value) -> Value:
        return where(counts, lang.exp2_approx((logit - _logit(first)) * math.log2(math.e)), 0)

    weight = term(_logit(own), lane < top)
    terms = [weight] if renormalize else [term(y, x < groups) for y, x in zip(logits, experts, strict=True)]
    total = _over_lanes(reduce(Value.__add__, terms), Value.__add__)
    with when((token < tokens) & (lane < top)):
        place = token.to(I64) * top + lane
        args.pointer("experts", I32)[place] = MOST_EXPERTS - own.to(I32)
        args.pointer("weights", F32)[place] = weight / total
