"""Fast matrix products whose GPU kernels are written in Python."""

__version__ = "0.1.0"
