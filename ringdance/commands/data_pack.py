"""Write image folders, ImageNet's tar files or Hugging Face parquet as indexed shards."""

import argparse
from typing import TYPE_CHECKING

from ringdance.commands.data_options import (
    add_source_arguments,
    at_least,
    path,
    progress,
    source_of,
    worker_count,
)
from utils import UserError, say, warn

if TYPE_CHECKING:
    from ringdance.data.packs.plans import Plan
    from ringdance.data.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("pack", nargs="?", type=path, metavar="PACK", help="the folder to write")
    parser.add_argument("-o", "--out", type=path, metavar="PACK", help="the same, as a flag")
    for flag, kind, default, about in (
        ("--short-side", at_least(8), None, "downsize larger images to this shorter side"),
        ("--quality", at_least(1, 100), 90, "of downsized JPEGs; default: 90"),
        ("--shard-mb", at_least(1), 256, "about so many MiB of originals in a shard; default: 256"),
        ("--max-broken", at_least(0), None, "in each split; default: 1%% of it, and at least 5"),
    ):
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=about)
    parser.add_argument("--overwrite", action="store_true", help="replace the pack in PACK")


def run(options: argparse.Namespace) -> int:
    from ringdance.data.packs.packer import Packer
    from ringdance.data.packs.shards import Encoding

    if options.train_dir and not (options.pack or options.out):
        options.data, options.pack = None, options.data
    if bool(options.pack) == bool(options.out):
        raise UserError("The pack needs one folder.\nRun ringdance data pack DATA PACK.")
    source, folder = source_of(options), options.pack or options.out
    if source.path and source.path.resolve() == folder.resolve():
        raise UserError(f"{folder} is the data itself.\nName a new folder for the pack.")
    plan = _plan(source, options.shard_mb * 2**20)
    for note in plan.notes:
        say(f"note      {note}")
    packer = Packer(plan, folder, Encoding(options.short_side, options.quality, source.decoding))
    if packer.is_done() and not options.overwrite:
        say(f"{folder} already holds these files. If their content has changed, add --overwrite.")
        return 0
    train, val = (len(split.files) for split in plan.splits.values())
    with progress("packed", train + val) as advance:
        manifest = packer.write(
            worker_count(options), options.overwrite, options.max_broken, advance
        )
    for name, cause in packer.broken.items():
        warn(f"{name} is broken, and training will pass over it: {cause}.")
    size = sum(entry.bytes for entry in manifest.files.values())
    say(
        f"{folder}: {train:,} training and {val:,} validation images, {len(plan.classes):,} "
        f"classes, {size / 1e6:,.1f} MB. Name it as DATA to train on it."
    )
    return 0


def _plan(source: "Source", shard_bytes: int) -> "Plan":
    from ringdance.data.packs.parquet import find_parquet, plan_parquet
    from ringdance.data.packs.plans import plan_files
    from ringdance.data.source import find_files

    if files := find_files(source):
        return plan_files(files, shard_bytes)
    if source.path and (parquet := find_parquet(source.path)):
        return plan_parquet(parquet, shard_bytes)
    problem = "holds nothing to pack" if source.path and source.path.exists() else "does not exist"
    raise UserError(
        f"{source.path} {problem}.\n"
        "Name class folders, ImageNet's tar files or parquet files. CIFAR needs no pack."
    )
