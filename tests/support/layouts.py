"""Ways to lay an array out in a buffer. Every number counts elements."""

from typing import NamedTuple


class Layout(NamedTuple):
    column_major: bool = False
    grain: int = 8  # a row is padded to a multiple of this,
    gap: int = 8  # and this many more lie before the next row
    step: int = 1  # between neighbours in a row
    offset: int = 0  # from an address that is a multiple of 16 bytes
    reversed_axes: tuple = ()
    given: tuple | None = None  # the strides themselves

    def strides(self, shape):
        if self.given is not None:
            return self.given
        axes = list(reversed(range(len(shape))))
        if self.column_major:
            axes[:2] = reversed(axes[:2])
        strides, stride = [0] * len(shape), self.step
        for axis in axes:
            strides[axis] = -stride if axis - len(shape) in self.reversed_axes else stride
            stride *= max(shape[axis], 1)
            if axis == axes[0]:
                stride += -stride % self.grain + self.gap
        return tuple(strides)


ROWS = Layout()
COLUMNS = Layout(column_major=True)
DENSE = Layout(grain=1, gap=0)
ODD_PITCH = Layout(gap=1)
MISALIGNED = Layout(offset=1)

# No tensor map can describe these.
AWKWARD = {
    "odd_pitch": ODD_PITCH,
    "even_pitch": Layout(gap=2),
    "misaligned": MISALIGNED,
    "steps": Layout(step=3),
    "odd_columns": Layout(column_major=True, gap=1),
    "column_steps": Layout(column_major=True, step=2, offset=3),
}
REVERSED = {
    "rows_reversed": Layout(reversed_axes=(-2,)),
    "columns_reversed": Layout(reversed_axes=(-1,)),
    "all_reversed": Layout(column_major=True, reversed_axes=(-3, -2, -1)),
}

# Of A and B, by BLAS's names.
TRANSPOSES = {"nn": (ROWS, ROWS), "nt": (ROWS, COLUMNS), "tn": (COLUMNS, ROWS), "tt": (COLUMNS, COLUMNS)}


def strided(*strides, offset=0):
    return Layout(given=strides, offset=offset)
