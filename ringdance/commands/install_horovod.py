"""Build Horovod for the PyTorch in this environment, and test it on two ranks."""

from ringdance.install.installer import add_arguments, run

__all__ = ["add_arguments", "run"]
