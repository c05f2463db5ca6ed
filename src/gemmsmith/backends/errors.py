"""What every vendor's back end raises."""


class NoGpuError(RuntimeError):
    """There is no GPU that gemmsmith can use."""
