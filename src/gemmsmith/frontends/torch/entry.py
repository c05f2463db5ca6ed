"""The module that `routing.py` imports for tensors. With it, every operator is registered."""

from gemmsmith.frontends.torch import experts, operator_kernels  # noqa: F401
from gemmsmith.frontends.torch.dispatch import run, signature_of

__all__ = ["run", "signature_of"]
