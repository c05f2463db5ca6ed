"""A student's own copy of a step, in a file outside the package."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from gemmsmith.backends.device import Device
from gemmsmith.ladder import STEPS
from gemmsmith.ladder.step import Step
from gemmsmith.ladder.tile import Tile
from gemmsmith.lang import KernelError


@dataclass(frozen=True)
class OwnStep(Step):
    """The step's name is its file's, and its parent is the step that the file names in `PARENT`."""

    loaded: ModuleType

    @property
    def module(self) -> ModuleType:
        return self.loaded

    @property
    def parent(self) -> Step:
        return STEPS[self.loaded.PARENT]

    @property
    def full_name(self) -> str:
        return self.name

    @property
    def source(self) -> str:
        """The file's text without its `PARENT` line, which is no change to the step."""
        lines = [x for x in super().source.splitlines(keepends=True) if not x.startswith("PARENT = ")]
        return f"{''.join(lines).rstrip()}\n"

    def valid_params(self, device: Device) -> Iterator[Tile]:
        """Yield only the file's defaults. If they make no kernel, the student must hear why."""
        yield self.params()


def starting_text(step: Step) -> str:
    """Return the text of a new copy of the step."""
    parent = step.parent if isinstance(step, OwnStep) else step
    note = "`gemmsmith ladder` compares this file with that step"
    return f'{step.source}\n\nPARENT = "{parent.full_name}"  # {note}\n'


def load_step(path: Path) -> OwnStep:
    """Run the file as a module. Raise ValueError, with the file's line, if it makes no step."""
    text, module = path.read_bytes(), ModuleType(f"gemmsmith_own_step_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _errors_in(path):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    parent, params, kernel = (vars(module).get(name) for name in ("PARENT", "Params", "kernel"))
    if not (isinstance(parent, str) and parent in STEPS):
        raise ValueError(
            f'{path} must name the step that it changes, as in PARENT = "fma.naive". '
            "`gemmsmith ladder STEP --copy FILE` starts such a file."
        )
    if not (inspect.isclass(params) and issubclass(params, Tile) and callable(kernel)):
        raise ValueError(f"{path} must define `Params`, a subclass of Tile, and `kernel(p, g)`.")
    for name, value in vars(params).items():
        if isinstance(value, int) and name not in inspect.get_annotations(params):  # a dataclass ignores it
            raise ValueError(f"{path}: the param {name} needs its type. Write `{name}: int = {value}`.")
    vars(module)["kernel"] = _errors_in(path)(kernel)
    return OwnStep(STEPS[parent].family, path.name, module)


@contextmanager
def _errors_in(path: Path) -> Iterator[None]:
    """Turn an error in the student's code into a ValueError that starts with its line."""
    try:
        yield
    except KernelError as error:
        raise ValueError(str(error)) from error
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None) or 1
        raise ValueError(f"{path}:{line}: {type(error).__name__}: {error}") from error
