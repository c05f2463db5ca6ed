"""A user's MmaOperator in the mma kernel. Its functions change the fragments on their way to the MMAs."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.core.operators import Terms
from gemmsmith.expression import Expression
from gemmsmith.kernels.sm80.accumulators import Accumulators
from gemmsmith.lang import F64, U32, Arguments, DType, Value, Var, lift, where


class TermProducts:
    """`valid_k` is the length of the first K tile, if it may be ragged. The zeros after it stay zeros."""

    def __init__(
        self, terms: Terms, acc: Accumulators, block_k: int, valid_k: Value | None, args: Arguments
    ) -> None:
        self.terms, self.acc, self.block_k = terms, acc, block_k
        self.numbers = [args.scalar(f"operator_number_{i}", x) for i, x in enumerate(terms.number_dtypes)]
        self.per_word = 2 if acc.a_dtype.itemsize == 2 else 1  # values of K
        # What is left of the K tile, from this lane's first value on
        self.k_left = None if valid_k is None else Var(valid_k - lang.thread_index() % 4 * self.per_word)

    def add_product(self, a: Sequence[Value], b: Sequence[Value], k: int) -> None:
        """Run every MMA on the fragments that start `k` into the K tile."""
        steps = self.acc.words_per_step(b)
        ks = [k + 4 * self.per_word * step for step in range(steps)]
        of_a = self._factors(0, a, [ks[i // 2 % steps] for i in range(len(a))], self.acc.a_dtype)
        of_b = self._factors(1, b, [ks[i % steps] for i in range(len(b))], self.acc.b_dtype)
        for accumulator, pairs in enumerate(self.terms.pairs):
            for f, g in pairs:
                self.acc.add_product(of_a[f], of_b[g], accumulator)
        if self.k_left is not None and ks[-1] + 4 * self.per_word == self.block_k:
            self.k_left.set(self.block_k)

    def _factors(
        self, side: int, words: Sequence[Value], ks: Sequence[int], dtype: DType
    ) -> dict[Expression, list[Value]]:
        return {
            f: [self._factor(f, word, k, dtype) for word, k in zip(words, ks, strict=True)]
            for f in self.terms.functions(side)
        }

    def _factor(self, function: Expression, word: Value, k: int, dtype: DType) -> Value:
        if function.text.endswith("return acc0"):
            return word
        wide, left = self.acc.stored_dtype, self.k_left
        if self.per_word == 1:
            x = self.terms.factor(function, word.view(dtype).to(wide), self.numbers).to(dtype)
            return (x if left is None else where(left > k, x, 0.0)).view(F64 if dtype == F64 else U32)
        low, high = (
            self.terms.unrounded(function, x.to(wide), self.numbers) for x in lang.unpack_pair(word, dtype)
        )
        pair = lang.round_pair(low, high, dtype)
        if left is None:
            return pair
        return pair & where(left > k + 1, lift(0xFFFFFFFF, U32), where(left > k, lift(0xFFFF, U32), 0))
