"""What `launch.on_ranks` starts on each rank."""

import importlib
import sys

from parallel.horovod_group import start_horovod
from ringdance.training.failures import run_guarded

if __name__ == "__main__":
    module, name, *arguments = sys.argv[1:]
    group = start_horovod()
    function = getattr(importlib.import_module(module), name)
    sys.exit(run_guarded(group, lambda: function(group, *arguments)))
