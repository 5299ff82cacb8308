"""What `launch.on_ranks` starts on each rank."""

import importlib
import sys

from ringdance.runtime.joining import join_as_launched
from ringdance.runtime.supervisor import supervised


def work(group):
    module, name, *arguments = sys.argv[1:]
    return getattr(importlib.import_module(module), name)(group, *arguments)


if __name__ == "__main__":
    sys.exit(supervised(join_as_launched, work, stall_seconds=600))
