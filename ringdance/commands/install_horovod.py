"""Build Horovod for the torch in this environment, and check it on two ranks."""

from ringdance.install.installer import add_arguments, run

__all__ = ["add_arguments", "run"]
