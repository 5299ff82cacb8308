"""Finding and loading a run's data on rank 0."""

import os
from dataclasses import replace
from pathlib import Path

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.recipe_fit import Hints
from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.files.zips import as_place
from ringdance.data.readers.pixel_range import with_pixel_range
from ringdance.data.readers.source import Source
from ringdance.data.readers.sources import Found, find_data, load_data
from ringdance.data.splits import Data
from ringdance.disk.paths import real_path
from ringdance.runs.console import wants_bar
from ringdance.runs.placement import Placement
from ringdance.runtime import cpu
from ringdance.training.run_data import PATHS, only_typed_table
from ringdance.utils import UserError, first_line, warn


def absolute_paths(typed: Overrides) -> Overrides:
    """Return the typed paths made absolute. They are checked again, since they grow longer."""
    paths = {name: str(real_path(typed[name])) for name in PATHS if name in typed}
    if "labels" in typed and not as_place(Path(typed["labels"])).exists():
        del paths["labels"]  # It is looked for within the data.
    if not typed.get("weights", "hf:").startswith("hf:"):
        # Links stay: in the hub's cache, config.json lies beside the link.
        paths["weights"] = os.path.abspath(typed["weights"])
    return check_layer(paths)


def find_resumed(source: Source, typed: Overrides, call: Invocation) -> Found:
    """Data that is named for --evaluate may be a copy of the run's own, or laid out otherwise."""
    bare = only_typed_table(source, typed)
    try:
        return find_data(source)
    except UserError as error:
        if not (call.evaluate and "data" in typed) or bare == source:
            raise
        cause = first_line(error)
    found = find_data(bare)
    if found.files and found.files.from_table:
        warn(f"the run's own table and columns do not fit, so they are chosen anew. {cause}")
    return found


def recipe_hints(typed: Settings, found: Found) -> Hints:
    """Choose the default recipe by the size of the images."""
    if found.small_size:
        return Hints("cifar", {"image_size": found.small_size})
    is_large_noise = typed.dataset == "synthetic" and models.stem_for(typed.input_size) == "large"
    is_large = found.files or found.datasets or is_large_noise
    return Hints("imagenet" if is_large else "cifar")


def with_measured_pixels(source: Source, found: Found) -> tuple[Source, Found]:
    """Give a new run's source the range of its pixel values, if they have more than 8 bits."""
    if found.files:
        source, files = with_pixel_range(source, found.files)
        return source, found._replace(files=files)
    if found.datasets and found.datasets.pixel_range:
        decoding = replace(source.decoding, pixel_range=found.datasets.pixel_range)
        return replace(source, decoding=decoding), found
    return source, found


def load_for_run(
    source: Source,
    placement: Placement,
    default_classes: list[str] | None,
    found: Found | None = None,
) -> Data:
    """Load the data, unless the run's folder would become a part of it."""
    call, found = placement.call, found or find_data(source)
    placement.refuse_inside(_listed_folders(source, found))
    cores = cpu.usable_cpus() if call.workers is None else call.workers
    return load_data(source, wants_bar(call.progress), found, cores, default_classes)


def _listed_folders(source: Source, found: Found) -> list[Path]:
    """The folders whose whole content is the data: a pack, or the splits' trees of images."""
    if source.pack:
        return [source.pack]
    if not found.files or found.files.from_table:
        return []
    lists = found.files.train, found.files.val, found.files.test
    return [Path(files.root) for files in lists if len(files) and files.extents is None]
