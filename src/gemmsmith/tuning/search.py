"""One search: compile, check and time every candidate, try variants of the fastest, and then race them."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from statistics import median

from gemmsmith.lang.program import KernelError
from gemmsmith.planner import winners
from gemmsmith.planner.launches import Launches
from gemmsmith.runtime.context import forget_plans
from gemmsmith.tuning.harness import ROUNDS, Harness, LoadedCandidate
from gemmsmith.tuning.journal import Journal
from gemmsmith.tuning.results import AnyParams, Progress, Trial, Tuned
from gemmsmith.tuning.rig import Rig
from gemmsmith.tuning.spaces import Space

MOST_COMPILES = 24  # how many compiles run at once
MOST_SPILL_BYTES = 256  # a candidate that spills more than this per thread is dropped
REFINED, RACED = 3, 8  # this many of the fastest candidates get variants, and enter the race
RACED_WITHIN = 1.1  # a candidate must be within this factor of the first pass's best time
LEAST_GAIN = 0.005  # a winner must beat the default by this fraction, on top of the race's noise


class Search:
    def __init__(
        self, rig: Rig, space: Space, progress: Callable[[Progress], object], *, again: bool
    ) -> None:
        self.rig, self.space, self.progress, self.default = rig, space, progress, space.candidates[0]
        self.key = winners.key_of(rig.label, space.name, space.problem, space.pins)
        self.journal = Journal(self.key, space, rig.backend.device.architecture, again=again)
        self.trials = self.journal.trials
        self.ready: dict[AnyParams, tuple[Trial, LoadedCandidate]] = {}
        self.measured = False

    @cached_property
    def harness(self) -> Harness:
        self.measured = True
        return Harness(self.rig, self.space.problem)

    def run(self) -> Tuned:
        tried = list(self.space.candidates)
        self._try(tried)
        # These candidates also enter the final race, so that one kernel's variants can't fill it.
        unrefined = self._leaders(tried, REFINED)
        for refine in self.space.refinements:
            tried += [variant for leader in self._leaders(tried, REFINED) for variant in refine(leader)]
            self._try(tried)
        winner = winners.find(self.key)
        raced = [vars(x.params) for x in self.trials.values() if x.raced_us]
        if self.measured or winner is None or winner.params not in raced:
            winner = self._race(unrefined)
        trials = [x for x in self.trials.values() if x.status != "invalid"]
        trials.sort(key=lambda x: (x.raced_us is None, x.us or math.inf))
        best = self.space.params(winner.params)
        return Tuned(
            self.rig.label,
            self.space.name,
            best,
            winner.us,
            self.default,
            winner.default_us,
            self.measured,
            trials,
        )

    def _leaders(self, among: Iterable[AnyParams], count: int) -> list[AnyParams]:
        times = {x: us for x in among if (us := self.trials[x].quick_us) is not None}
        ranked = sorted(times, key=times.__getitem__)
        return [x for x in ranked[:count] if times[x] <= RACED_WITHIN * times[ranked[0]]]

    def _try(self, candidates: Iterable[AnyParams]) -> None:
        """Check and time the new candidates.

        All compile first, since a thread with the GIL would delay launches.
        """
        loaded = self._load([x for x in dict.fromkeys(candidates) if x not in self.trials])
        for done, params in enumerate(loaded, start=1):
            if self._is_right(params):
                trial, ready = self.ready[params]
                self.journal.add(replace(trial, quick_us=self.harness.quick_us(ready)))
            self.progress(Progress("timing", done, len(loaded)))

    def _load(self, candidates: Sequence[AnyParams]) -> list[AnyParams]:
        """Compile the candidates, and return those that can run. This thread traces while others compile."""
        missing, done = [x for x in candidates if x not in self.ready], 0
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILES))
        pending: set[Future[tuple[Trial, LoadedCandidate | None]]] = set()

        def note(trial: Trial, ready: LoadedCandidate | None) -> None:
            nonlocal done
            if ready is None:
                self.journal.add(trial)
            else:
                self.ready[trial.params] = trial, ready
            done += 1
            self.progress(Progress("compiling", done, len(missing)))

        try:
            for params in missing:
                try:
                    schedule = self.space.schedule(params)
                except ValueError as reason:
                    note(Trial(params, "invalid", str(reason)), None)
                except KernelError as reason:
                    note(Trial(params, "uncompiled", str(reason)), None)
                else:
                    pending.add(pool.submit(self._compile, params, schedule))
                for future in [x for x in pending if x.done()]:
                    pending.remove(future)
                    note(*future.result())
            for future in as_completed(pending):
                note(*future.result())
        finally:
            pool.shutdown(cancel_futures=True)
        return [x for x in candidates if x in self.ready]

    def _compile(self, params: AnyParams, schedule: Launches) -> tuple[Trial, LoadedCandidate | None]:
        try:
            ready = LoadedCandidate(self.rig.backend.bind(schedule.launches), schedule.scratch_bytes)
            registers, spill_bytes, _ = max(self.rig.resources(x.program) for x in schedule.launches)
        except (KernelError, RuntimeError, ValueError) as reason:
            return Trial(params, "uncompiled", str(reason)), None
        trial = Trial(params, "timed", registers=registers, spill_bytes=spill_bytes)
        if spill_bytes > MOST_SPILL_BYTES and params != self.default:
            return replace(trial, status="spills", reason=f"each thread spills {spill_bytes:,} bytes"), None
        return trial, ready

    def _is_right(self, params: AnyParams) -> bool:
        (trial, ready), harness, name = self.ready[params], self.harness, f"{self.space.name} with {params}"
        try:
            wrong = harness.wrong_elements(ready)
        except (RuntimeError, ValueError) as reason:
            self.journal.add(replace(trial, status="failed", reason=str(reason)))
            try:
                harness.differences()
            except RuntimeError:
                raise RuntimeError(
                    f"{name} faulted ({reason}), and this process can't use the GPU any more. "
                    "Tune again in a new one: the search resumes without that candidate."
                ) from reason
            warnings.warn(f"{name} failed to run, and is dropped: {reason}", RuntimeWarning, stacklevel=1)
            return False
        if wrong:
            self.journal.add(replace(trial, status="wrong", reason=f"{wrong:,} elements are wrong"))
            message = f"{name} gives a WRONG result in {wrong:,} elements, and is dropped. That is a bug."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return not wrong

    def _race(self, also: list[AnyParams]) -> winners.Winner:
        racers: list[AnyParams] = []
        while leaders := self._leaders(self.trials, RACED):
            entered = [x for x in dict.fromkeys([*leaders, *also, self.default]) if self.trials[x].quick_us]
            racers = [x for x in self._load(entered) if self._is_right(x)]  # saved trials are checked again
            if racers == entered:
                break
        if not leaders:
            first = self.trials[self.default]
            raise RuntimeError(
                f"every candidate was dropped. For the default, {first.params}: {first.reason}"
            )
        rounds = self.harness.race(
            [self.ready[x][1] for x in racers], lambda done: self.progress(Progress("racing", done, ROUNDS))
        )
        us = {x: median(times) for x, times in zip(racers, rounds, strict=True)}
        noise = {x: median(abs(t - us[x]) for t in times) for x, times in zip(racers, rounds, strict=True)}
        best, default = min(us, key=us.__getitem__), self.default
        if default in us and us[best] + noise[best] + noise[default] >= us[default] * (1 - LEAST_GAIN):
            best = default
        winner = winners.Winner(self.key, dict(vars(best)), us[best], us.get(default))
        try:
            winners.save(winner)
        except OSError as reason:
            message = f"the winner couldn't be saved, so later calls won't use it: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        forget_plans()
        for trial in [x for x in self.trials.values() if x.raced_us or x.params in us]:
            self.journal.add(replace(trial, raced_us=us.get(trial.params)))
        return winner
