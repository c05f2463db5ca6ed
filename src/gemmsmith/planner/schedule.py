"""The kernels of one call, in order: any packing, the products, and a copy if `out` overlaps an input."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.kernels.epilogue import passes as epilogue_passes
from gemmsmith.lang import Program
from gemmsmith.lang.types import C_NAMES
from gemmsmith.planner import reductions, split_precision, winners
from gemmsmith.planner.choice import NO_PINS, Choice, updated
from gemmsmith.planner.costs import copies
from gemmsmith.planner.families import Family, families_for, portable, short_k, small, thin
from gemmsmith.planner.launches import Fusion, Launches, Overlap, within
from gemmsmith.planner.other_rows import programs_for_other_rows
from gemmsmith.planner.products import product_of, with_rows

_VALUES_WEIGHT = 8  # Values of an eighth of the operands' size add a quarter to a product's traffic.


class Plan(Launches):
    """All the launches of one problem. `pins` are the params that the caller fixed."""

    def __init__(self, problem: Problem, device: Device, pins: Params, overlap: Overlap = "none") -> None:
        self.given = problem, device, overlap
        if problem.max_sms:
            if problem.max_sms >= device.multiprocessors:
                problem = replace(problem, max_sms=None)
            device = device.limited_to(problem.max_sms)
        super().__init__(problem)
        self.is_pinned = pins != NO_PINS
        product = product_of(problem)
        if not product.is_planned:
            _check_types(problem)
            product.is_planned = True
        self.layer = product if product.may_be_a_layer else None
        if problem.batch_invariant and pins.splits_k:
            name = "split" if (pins.split or 1) > 1 else "cluster_k"
            raise ValueError(
                f"params: batch_invariant=True sums K in one part, so {name} can't be {getattr(pins, name)}"
            )
        result = problem.result
        self.choice: Choice | None = None
        self.product = problem  # as its kernel sees it, after any packing
        if 0 in result.out.shape:
            return
        result = self.writable(result)
        outs = result.outs
        if overlap == "any":
            result = result.into(*map(self.scratch_like, outs))
        if result.in_place != (overlap == "in place"):
            result = replace(result, in_place=overlap == "in place")
        if result is not problem.result:
            problem = problem.with_matrices(problem.a, problem.bs, result)
        if problem.precision == "split":
            self.choice = split_precision.add(
                self, problem, device, pins, self._add_whole, lambda x: Plan(x, device, NO_PINS).choice
            )
        else:
            self.choice = self._add_whole(problem, device, pins)
        if self.choice:
            self.product = self.choice.problem
            if problem.max_sms:
                self.choice = self.choice._replace(launch=within(self.choice.launch, problem.max_sms))
        if overlap == "any":
            for copy, out in zip(result.outs, outs, strict=True):
                self.copy(copy, out, "copy the result into out, which overlaps an input")

    def _add_whole(self, problem: Problem, device: Device, pins: Params) -> Choice | None:
        if problem.result.reductions and short_k.is_chosen(problem, device, pins):
            return short_k.add(self, problem, device, pins)
        if problem.result.reductions and not _fuses_reductions(problem, device, pins):
            return reductions.add_unfused(self, problem, lambda x: self._add_result(x, device, pins))
        return self._add_result(problem, device, pins)

    def _add_result(self, problem: Problem, device: Device, pins: Params) -> Choice | None:
        if problem.k or (problem.b.storage and problem.b.storage.format.leaves_zeros):
            return self._add_products(problem, device, pins)
        zeros = elementwise.launch(problem.result, zeros=len(problem.bs), operator=problem.operator)
        self.add(zeros, "the epilogue of zeros, since K is 0")
        return None

    def _add_products(self, problem: Problem, device: Device, pins: Params) -> Choice:
        """Add the cheapest family's launches, and a pass for whatever that family doesn't fuse."""
        if epilogue_passes.are_needed(problem):
            products, passes = epilogue_passes.split(problem, self.scratch_like)
            choices = [self._add_products(x, device, pins) for x in products]
            for launch in passes:
                self.add(launch, "the epilogue")
            return choices[-1]
        may_pack, multiplied = problem.reads_through, problem
        if any(problem.transforms):
            a, b = (
                replace(x, dtype=transform.out.dtype) if transform else x
                for x, transform in zip((problem.a, problem.b), problem.transforms, strict=True)
            )
            multiplied = problem.with_matrices(a, (b, *problem.bs[1:]))
        families = families_for(multiplied, device, pins)
        family = _cheapest(families, multiplied, device, pins)
        if len(families) > 1:
            # Comparing families is slow, so that is done only at powers of two.
            family_at = cache(partial(_family_at, multiplied, device, pins))
            self.kinds[_family_at, product_of(multiplied)] = lambda m: family_at(1 << (m - 1).bit_length())
        if not (may_pack or problem.has_several_bs):
            return family.add(self, problem, device, pins)
        if family is not portable:  # only that one reads one type and multiplies another
            copies_b_itself = problem.b.storage and problem.b.storage.format.family
            changes_b = multiplied.b.dtype != problem.b.dtype and not copies_b_itself
            problem = self.packed(problem, multiplied.a.dtype != problem.a.dtype, changes_b)
        fusion = family.fusion(problem, device, pins)
        self.kinds[family.fusion, product_of(problem)] = partial(_fusion_at, family, problem, device, pins)
        problem = self.packed(problem, not fusion.a, not fusion.b)
        if len(problem.bs) > fusion.b_count:
            problem = self._add_all_but_last(fusion.b_count, family, problem, device, pins)
        choice = family.add(self, problem, device, pins)
        if may_pack and choice.params.pack is None:
            return Choice(updated(choice.params, pack=not problem.reads_through), *choice[1:])
        return choice

    def _add_all_but_last(
        self, count: int, family: Family, problem: Problem, device: Device, pins: Params
    ) -> Problem:
        """Multiply the earlier right operands into scratch memory. Return the problem of the last `count`."""
        result, stored = problem.result, list[Matrix]()
        for i in range(len(problem.bs) - count):
            sums = [self.scratch_like(result.out, result.acc_dtype) for _ in problem.operator.zeros]
            one = problem.with_right_operands(slice(i, i + 1), Result.of_sums(sums, result.symmetry))
            family.add(self, one, device, pins)
            stored += sums
        result = result.with_matrices(result.outs, result.operands, tuple(stored))
        return problem.with_right_operands(slice(-count, None), result)

    def programs_for_other_rows(self) -> list[Program]:
        problem, device, overlap = self.given
        if not self.choice or problem.result.symmetry:  # another M is then another N too
            return []
        return programs_for_other_rows([problem], lambda other: Plan(other[0], device, NO_PINS, overlap))


def best_plan(
    problem: Problem, device: Device, pins: Params, overlap: Overlap = "none", gpu: str | None = None
) -> Plan:
    """Use the winner that is saved under the label `gpu` if there is a valid one, and else the cost model."""
    if (
        gpu
        and winners.are_any(again=not product_of(problem).is_planned)
        and problem.is_plain
        and not problem.result.reductions
        and not (problem.batch_invariant or problem.max_sms)
        and (winner := winners.find_listed(winners.key_of(gpu, winners.LIBRARY, problem, pins.pinned())))
    ):
        with contextlib.suppress(TypeError, ValueError):
            plan = Plan(problem, device, Params(**winner.params), overlap)
            reason = f"The tuner chose this kernel, which took {winner.us:.1f} µs"
            if winner.default_us is not None:
                reason += f" where the planner's choice took {winner.default_us:.1f} µs"
            plan.choice = plan.choice and plan.choice._replace(why=f"{reason}.")
            plan.is_pinned = pins != NO_PINS
            return plan
    return Plan(problem, device, pins, overlap)


def _fuses_reductions(problem: Problem, device: Device, pins: Params) -> bool:
    """Return whether the kernel that suits the product holds whole sums, which it can then reduce."""
    if problem.format_family or epilogue_passes.are_needed(problem) or reductions.depend_on_tiles(problem):
        return False
    if pins.kernel in short_k.KERNELS:  # it raises the kernel's refusal
        return True
    sums = reductions.scratch_for_values(Launches(problem), problem, problem.result.acc_dtype)
    bare = problem.with_matrices(problem.a, problem.bs, Result.of_sums([sums]))
    choice = Plan(bare, device, pins).choice
    # A slower kernel that can reduce saves storing the values and reading them again.
    is_heavy = _VALUES_WEIGHT * sums.distinct_bytes > problem.a.distinct_bytes + problem.b.distinct_bytes
    is_split = choice and choice.params.kernel == "split_k" and choice.params.splits_k
    if choice and is_split and is_heavy and pins == NO_PINS:  # a split must gain more than that traffic costs
        whole = Plan(bare, device, Params(split=1)).choice
        if whole and whole.time_us < choice.time_us + copies.moving_us(2 * sums.distinct_bytes, device):
            choice = whole
    if choice is None or (choice.params.split or 1) * (choice.params.lanes or 1) > 1:
        return False
    if choice.params.kernel in reductions.KERNELS:
        return True
    is_replaceable = choice.params.kernel in (*thin.KERNELS, *small.KERNELS)
    return pins.kernel is None and (is_replaceable or (choice.params.kernel == "split_k" and is_heavy))


def _cheapest(families: Sequence[Family], problem: Problem, device: Device, pins: Params) -> Family:
    """Each family plans the bare product, and its time includes the copies that it would make."""

    def time_us(family: Family) -> float:
        trial = Launches(problem)
        choice = family.add(trial, problem, device, pins)
        return copies.passes_us(trial.copies, [choice.time_us], device)

    is_bare = not (problem.reads_through or problem.has_several_bs)
    return min(families, key=time_us) if len(families) > 1 and is_bare else families[0]


def _family_at(problem: Problem, device: Device, pins: Params, m: int) -> Hashable:
    other = with_rows(problem, m)
    return _cheapest(families_for(other, device, pins), other, device, pins).KERNELS


def _fusion_at(family: Family, problem: Problem, device: Device, pins: Params, m: int) -> Fusion:
    return family.fusion(with_rows(problem, m), device, pins)


def _check_types(problem: Problem) -> None:
    transforms = [x for x in problem.transforms if x]
    for x, transform in zip((problem.a, problem.b), problem.transforms, strict=True):
        dtype = transform.out.dtype if transform else x.dtype
        if not problem.operator.takes_complex and (dtype not in C_NAMES or x.dtype not in C_NAMES):
            raise TypeError(f"on a GPU, gemmsmith multiplies integers, floats, e4m3fn and e5m2, not {dtype}")
    for x in problem.result.outs:
        if x.dtype not in C_NAMES:
            raise TypeError(f"on a GPU, the result can be of integers, floats, e4m3fn or e5m2, not {x.dtype}")
    for x in (x for result in (problem.result, *transforms) for x in result.operands):
        if x.dtype not in C_NAMES:
            raise TypeError(f"on a GPU, an epilogue or a transform can't read an array of {x.dtype}")
