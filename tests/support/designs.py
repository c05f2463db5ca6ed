"""Making the planner choose a given design."""

import pytest

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.core.call import Call
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner.candidates import Form, build
from gemmsmith.planner.schedule import Plan
from gemmsmith.runtime.dispatch import with_views
from support.layouts import COLUMNS, ROWS, TRANSPOSES
from support.numbers import BF16, F16, F32
from support.targets import Target, cases

_ALONE = {"cluster_m": 1, "cluster_n": 1}
PERSISTENT = gs.Params(kernel="persistent", block_m=64, block_n=64, stages=3, **_ALONE)
SPLIT_K = gs.Params(kernel="split_k", swap=True, block_m=64, block_n=16, stages=3, split=2, **_ALONE)
both_kernels = cases("params", {"persistent": PERSISTENT, "split_k": SPLIT_K})


def problem_for(a, b, out):
    return problem_of(with_views(Call(a, (b,), outs=() if out is None else (out,))))


def programs(a, b, out=None, params=None):
    """What a plain product would launch on an H200."""
    return [launch.program for launch in Plan(problem_for(a, b, out), H200, params or gs.Params()).launches]


class Variant:
    """A design, and all else that its compiled kernel depends on."""

    def __init__(self, design, transposes, dtype, wide, swap):
        self.design, self.transposes, self.dtype, self.swap = design, transposes, dtype, swap
        self.layouts, self.out_dtype = TRANSPOSES[transposes], F32 if wide else dtype
        # The planner swaps these designs only for a column-major result. ANY_WIDTH has tests of its own.
        self.out_layout = COLUMNS if swap and design.kernel != "split_k" else ROWS

    @classmethod
    def rotating(cls, design, turn):
        """The first 32 turns give every combination, and the first 4 give each choice."""
        dtype, wide = (BF16, F16)[(turn + turn // 4) % 2], (turn // 2 + turn // 8) % 2
        return cls(design, list(TRANSPOSES)[turn % 4], dtype, wide, bool((turn.bit_count() + 1) % 2))

    def parameter(self, *more, marks=()):
        design = "_".join(map(str, self.design))
        name = f"{design}-{self.transposes}-{self.dtype}-{self.out_dtype}{'-swap' * self.swap}"
        return pytest.param(self, *more, id="-".join([name, *more]), marks=marks)

    def samples(self):
        """Host arrays a, b and out, of this variant's types and layouts."""
        dtypes, layouts = (self.dtype, self.dtype, self.out_dtype), (*self.layouts, self.out_layout)
        return [Target().output((64, 64), *kind) for kind in zip(dtypes, layouts, strict=True)]

    def form(self):
        problem = problem_for(*self.samples())
        return Form.of(problem.transposed() if self.swap else problem)

    def params(self, widths=()):
        return build(self.design, self.swap, None, self.form(), H200, widths).params
