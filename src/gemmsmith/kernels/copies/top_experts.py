"""Pick each token's largest logits, and take their softmax. A token has 32 lanes, which hold its logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.copies.teams import over_team
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Value, Var, loop, when, where
from gemmsmith.lang.deferred import program_of

LANES = 32  # Lane j keeps choice j, so this is also the most choices.
MOST_EXPERTS = 2048  # whose logits fit in the lanes' registers
_THREADS = 128


def launch(logits: Region, top: int, renormalize: bool, results: list[Region]) -> Launch:
    (tokens, groups), (down, across) = logits.shape, logits.strides
    arguments: dict[str, Argument] = {"logits": logits, "down": down, "across": across, "top": top}
    arguments |= {"tokens": tokens, "groups": groups, "experts": results[0], "weights": results[1]}
    settings = logits.dtype, ceil_div(groups, LANES), renormalize, tuple([x.dtype for x in results])
    program = program_of(top_experts, *settings, name="top_experts", threads=_THREADS)
    return Launch(program, max(1, ceil_div(tokens, _THREADS // LANES)), arguments)


def _over_lanes(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    return over_team([reduce(combine, values)], combine, LANES)[0]


def _ordered(bits: Value) -> Value:
    """Turn a float's bits into an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 2**31 - 1)


class _Keys:
    """A key is an integer that is larger for a larger logit, and then for an earlier expert. NaN is largest.

    A 16-bit logit leaves the low bits of a float32 free for the expert, so its key has only 32 bits.
    """

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.shift = (I64, 32) if dtype == F32 else (I32, 0)
        self.least = -(2 ** (31 + self.shift))
        self.logit_bits = -1 if self.shift else -MOST_EXPERTS

    def of(self, logit: Value, expert: Value) -> Value:
        bits = _ordered(where(logit != logit, 2**31 - 1, where(logit == 0, 0, logit.view(I32))))
        return (bits & self.logit_bits).to(self.dtype) << self.shift | (MOST_EXPERTS - 1 - expert).to(
            self.dtype
        )

    def logit(self, key: Value) -> Value:
        return (_ordered((key >> self.shift).to(I32)) & self.logit_bits).view(F32)

    def expert(self, key: Value) -> Value:
        return MOST_EXPERTS - 1 - key.to(I32) % MOST_EXPERTS


def top_experts(
    dtype: DType, each: int, renormalize: bool, results: tuple[DType, ...], args: Arguments
) -> None:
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
    kind = _Keys(dtype)
    keys = [
        where(x < groups, kind.of(logit, x), kind.least) for logit, x in zip(logits, experts, strict=True)
    ]
    last = Var(first := _over_lanes(keys, lang.maximum))
    own = Var(first)
    for choice in loop(1, top, unroll=1):
        last.set(_over_lanes([where(key < last, key, kind.least) for key in keys], lang.maximum))
        own.set(where(lane == choice, last, own))

    def term(logit: Value, counts: Value) -> Value:
        return where(counts, lang.exp2_approx((logit - kind.logit(first)) * math.log2(math.e)), 0)

    weight = term(kind.logit(own), lane < top)
    terms = [weight] if renormalize else [term(y, x < groups) for y, x in zip(logits, experts, strict=True)]
    total = _over_lanes(terms, Value.__add__)
    with when((token < tokens) & (lane < top)):
        place = token.to(I64) * top + lane
        args.pointer("experts", results[0])[place] = kind.expert(own).to(results[0])
        args.pointer("weights", results[1])[place] = (weight / total).to(results[1])
