"""The time to serve prompts of new lengths, in processes that have served only one request."""

from __future__ import annotations

import gc
import importlib
import os
import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from gemmsmith.bench.models.checks import fault, relative_error
from gemmsmith.bench.models.rows import ModelRow
from gemmsmith.bench.models.workloads import DENSE, MOST_ERROR, STOCK, Setup, build, converted, tokens
from gemmsmith.bench.recovery import Recovery
from gemmsmith.bench.rows import failure
from gemmsmith.timing.torch_clocks import WALL

CACHES = "empty", "warm"  # the first process fills the cache for the second
LENGTH_RANGE = 128  # the longest prompt over the shortest

_models: dict[str, Any] = {}  # each process keeps its model here between prompts


class Prompts:
    """Our process and a stock one take turns at each prompt, so a change in the host's speed hits both."""

    def __init__(self, setup: Setup, resources: ExitStack) -> None:
        self.setup, self.folder = setup, resources.enter_context(tempfile.TemporaryDirectory())
        self.processes = {
            cache: {x: resources.enter_context(closing(Recovery(in_worker=True))) for x in (STOCK, DENSE)}
            for cache in CACHES
        }

    def prepare(self) -> list[Future[object]]:
        start = partial(_import, self.folder)
        return [process.start(start) for pair in self.processes.values() for process in pair.values()]

    def rows(self) -> Iterator[ModelRow]:
        for cache, pair in self.processes.items():
            name = f"{self.setup.prompts} prompts, {cache} cache"
            row = partial(ModelRow, section="prompts", name=name, variant=DENSE)
            try:
                (peer_us, expected), (us, logits) = self._served(pair)
                error = relative_error(logits, expected)
            except Exception as reason:
                yield row(problem=failure(reason))
            else:
                problem = fault(error, MOST_ERROR)
                yield row(problem=problem) if problem else row(relative_error=error, us=us, peer_us=peer_us)
            for process in pair.values():
                process.close()  # waits for it to exit, so that it has finished writing the cache

    def _served(self, pair: dict[str, Recovery]) -> list[tuple[float, Any]]:
        """Return the microseconds that each side takes for all the prompts, and its logits."""
        setup, draw, answers = self.setup, random.Random(1), {x: list[tuple[float, Any]]() for x in pair}
        for variant, process in pair.items():
            process.run(partial(_start, setup, variant, self.folder))
        for i in range(setup.prompts):
            length = max(2, int(setup.long_prompt * LENGTH_RANGE ** (draw.random() - 1)))
            for variant in list(pair)[:: (-1) ** i]:
                answers[variant].append(pair[variant].run(partial(_answer, setup, variant, length)))
        return [
            (sum(us for us, _ in x), torch.cat([torch.from_numpy(logits) for _, logits in x]))
            for x in answers.values()
        ]


def _import(cache_folder: str) -> None:
    os.environ["GEMMSMITH_CACHE"] = cache_folder
    for module in ("gemmsmith.torch", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)


def _start(setup: Setup, variant: str, cache_folder: str) -> None:
    """Build the model, and answer one request."""
    _import(cache_folder)
    _models[variant] = converted(build(setup.llama, setup.device), variant)
    _answer(setup, variant, setup.context)
    gc.collect()  # a full collection is due after the imports, and takes as long as 30 prompts


def _answer(setup: Setup, variant: str, length: int) -> tuple[float, Any]:
    """Return the microseconds that a prompt takes, and its logits."""
    prompt, logits = tokens(setup.llama, setup.device, 1, length), []

    def answer() -> None:
        logits.append(_models[variant](prompt, logits_to_keep=1).logits)

    with torch.no_grad(), WALL.start(answer) as timed:
        return timed(), logits[0].float().cpu().numpy()
