"""The check that hands a call to the PyTorch front end when Dynamo, `torch.compile`'s tracer, is at work."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _before_dynamo_is_imported() -> Any:
    global _frame_hook
    if "torch._dynamo" not in sys.modules:
        return None
    torch = sys.modules["torch"]
    # Before PyTorch 2.8 this function is missing, or each call drops a reference to its result.
    is_sound = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 8)
    _frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback if is_sound else lambda: None
    return _frame_hook()


_frame_hook: Callable[[], Any] = _before_dynamo_is_imported


def under_dynamo() -> Any:
    """Return a true value if Dynamo is tracing the caller, or would trace the functions that it calls."""
    return _frame_hook()


# Dynamo traces this in place of the function's body.
under_dynamo._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def dynamo() -> Any:
    """Return the module that handles calls under Dynamo."""
    from gemmsmith.frontends.torch.dynamo import entry

    return entry
