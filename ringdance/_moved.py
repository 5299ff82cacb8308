"""Keeps the import paths of earlier releases working. The project's own code never uses them.

An old path gives the very same module as the new one, so classes are identical and a patch of
either reaches both.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "ringdance.data.augment": "ringdance.data.transforms.augment",
    "ringdance.data.cifar": "ringdance.data.readers.cifar",
    "ringdance.data.cifar_layouts": "ringdance.data.readers.cifar_layouts",
    "ringdance.data.dali": "ringdance.data.loaders.dali",
    "ringdance.data.download": "ringdance.data.readers.download",
    "ringdance.data.generated": "ringdance.data.readers.generated",
    "ringdance.data.loader": "ringdance.data.loaders.loader",
    "ringdance.data.mixing": "ringdance.data.transforms.mixing",
    "ringdance.data.safe_pickle": "ringdance.data.readers.safe_pickle",
    "ringdance.data.shared_batches": "ringdance.data.loaders.shared_batches",
    "ringdance.data.small_images": "ringdance.data.readers.small_images",
    "ringdance.data.source": "ringdance.data.readers.source",
    "ringdance.data.sources": "ringdance.data.readers.sources",
    "ringdance.data.thumbnails": "ringdance.reports.thumbnails",
    "ringdance.data.tta": "ringdance.data.transforms.tta",
    "ringdance.training.ancestry": "ringdance.runtime.ancestry",
    "ringdance.training.averaging": "ringdance.optim.ema",
    "ringdance.training.background_write": "ringdance.runs.background_write",
    "ringdance.training.checkpoint_file": "ringdance.runs.checkpoint_file",
    "ringdance.training.config_files": "ringdance.config.files",
    "ringdance.training.console": "ringdance.runs.console",
    "ringdance.training.cpu": "ringdance.runtime.cpu",
    "ringdance.training.data_settings": "ringdance.config.data_settings",
    "ringdance.training.device": "ringdance.runtime.device",
    "ringdance.training.exchanges": "ringdance.strategies",
    "ringdance.training.exchanges.allreduce": "ringdance.strategies.allreduce",
    "ringdance.training.exchanges.base": "ringdance.strategies.base",
    "ringdance.training.exchanges.gossip": "ringdance.strategies.gossip",
    "ringdance.training.exchanges.powersgd": "ringdance.strategies.powersgd",
    "ringdance.training.exchanges.wrapped": "ringdance.strategies.wrapped",
    "ringdance.training.exchanges.zero": "ringdance.strategies.zero",
    "ringdance.training.failures": "ringdance.runtime.failures",
    "ringdance.training.flags": "ringdance.config.flags",
    "ringdance.training.foreign_flags": "ringdance.config.foreign_flags",
    "ringdance.training.head_files": "ringdance.runs.head_files",
    "ringdance.training.history": "ringdance.runs.history",
    "ringdance.training.initial_weights": "ringdance.runs.initial_weights",
    "ringdance.training.joining": "ringdance.runtime.joining",
    "ringdance.training.known_errors": "ringdance.runtime.known_errors",
    "ringdance.training.late_sums": "ringdance.runtime.late_sums",
    "ringdance.training.launcher": "ringdance.config.launcher",
    "ringdance.training.lifetime": "ringdance.runtime",
    "ringdance.training.lifetime.alarms": "ringdance.runtime.alarms",
    "ringdance.training.lifetime.pulse": "ringdance.runtime.pulse",
    "ringdance.training.lifetime.signals": "ringdance.runtime.signals",
    "ringdance.training.lifetime.stalls": "ringdance.runtime.stalls",
    "ringdance.training.lifetime.time_limit": "ringdance.runtime.time_limit",
    "ringdance.training.lifetime.watchdog": "ringdance.runtime.watchdog",
    "ringdance.training.muon": "ringdance.optim.muon",
    "ringdance.training.optimizers": "ringdance.optim.optimizers",
    "ringdance.training.placement": "ringdance.runs.placement",
    "ringdance.training.precision": "ringdance.runtime.precision",
    "ringdance.training.progress": "ringdance.runs.progress",
    "ringdance.training.recipe_fit": "ringdance.config.recipe_fit",
    "ringdance.training.records": "ringdance.runs.records",
    "ringdance.training.rendezvous": "ringdance.runtime.rendezvous",
    "ringdance.training.resolve": "ringdance.config.resolve",
    "ringdance.training.run_folder": "ringdance.runs.folder",
    "ringdance.training.same_job": "ringdance.runtime.same_job",
    "ringdance.training.schedule": "ringdance.optim.schedule",
    "ringdance.training.schema": "ringdance.config.schema",
    "ringdance.training.settings": "ringdance.config.settings",
    "ringdance.training.sutskever": "ringdance.optim.sutskever",
    "ringdance.training.wandb_log": "ringdance.runs.wandb_log",
    "ringdance.training.whitening_bias": "ringdance.optim.whitening_bias",
}


class _OldPaths:
    """A finder and loader of Python's import system for the paths in `MOVED`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python. The module that it makes is only a placeholder."""

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in sys.modules afterwards.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def keep_old_paths() -> None:
    """Make the old paths importable."""
    # First in line, or Python would load a moved package's files again under their old names.
    sys.meta_path.insert(0, _OldPaths())
