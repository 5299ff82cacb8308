"""Write image folders, a zip, ImageNet's tar files or Hugging Face parquet as indexed shards."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ringdance.commands.data_options import (
    add_source_arguments,
    at_least,
    path,
    progress,
    source_of,
    worker_count,
)
from ringdance.commands.places import check_reachable, check_writable
from ringdance.utils import UserError, printable, say, warn

if TYPE_CHECKING:
    from ringdance.data.packs.packer import Packer
    from ringdance.data.packs.plans import Plan
    from ringdance.data.readers.source import Source

_OTHER_FOLDER = "Name another folder for the pack."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the data, the pack's folder, and how images are stored in it."""
    add_source_arguments(parser)
    parser.add_argument("pack", nargs="?", type=path, metavar="PACK", help="Write this folder.")
    parser.add_argument("-o", "--out", type=path, metavar="PACK", help="Name PACK by a flag.")
    parser.add_argument(
        "--short-side",
        type=at_least(8),
        metavar="N",
        help="Downsize larger images, so that their shorter side has N pixels.",
    )
    parser.add_argument(
        "--quality",
        type=at_least(1, 100),
        default=90,
        metavar="N",
        help="Store downsized images at this JPEG quality. The default is 90.",
    )
    parser.add_argument(
        "--shard-mb",
        type=at_least(1),
        default=256,
        metavar="N",
        help="Put about N MiB of the original files in each shard. The default is 256.",
    )
    parser.add_argument(
        "--max-broken",
        type=at_least(0),
        metavar="N",
        help="Allow N broken images in each split. The default is 1%% of it, and at least 5.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the pack in PACK.")


def run(options: argparse.Namespace) -> int:
    """Write the pack unless it is complete already, and return the exit code."""
    from ringdance.data.packs.pack_folder import PackFolder
    from ringdance.data.packs.packer import Packer
    from ringdance.data.packs.shards import Encoding

    if options.train_dir and not (options.pack or options.out):
        options.data, options.pack = None, options.data
    if bool(options.pack) == bool(options.out):
        raise UserError("The pack needs one folder.\nRun ringdance data pack DATA PACK.")
    source, target = source_of(options), options.pack or options.out
    check_reachable(target, _OTHER_FOLDER)
    if not target.exists():
        check_writable(target, _OTHER_FOLDER)
    plan = _plan(source, target, options.shard_mb * 2**20)
    for note in plan.notes:
        say(f"note      {printable(note)}")
    packer = Packer(plan, target, Encoding(options.short_side, options.quality, source.decoding))
    folder = PackFolder(target)
    try:
        if packer.is_done() and not options.overwrite:
            folder.clear_up()
            say(
                f"{printable(str(target))} already holds these files. "
                "If their content has changed, add --overwrite."
            )
        else:
            _write(packer, plan, target, options)
    finally:
        leftovers = folder.describe_leftovers()
        if leftovers:
            say(f"note      {leftovers}", sys.stderr)
    return 0


def _write(packer: "Packer", plan: "Plan", target: Path, options: argparse.Namespace) -> None:
    from ringdance.data.splits import counts_text

    sizes = {name: len(split.files) for name, split in plan.splits.items()}
    with progress("packed", sum(sizes.values())) as advance:
        manifest = packer.write(
            worker_count(options), options.overwrite, options.max_broken, advance
        )
    for name, cause in packer.broken.items():
        warn(printable(f"{name} is broken, and training will pass over it: {cause}."))
    if packer.kept_shards:
        say(
            f"note      {packer.kept_shards:,} shard(s) are from an earlier try. "
            "If their images have changed since, pack once more with --overwrite."
        )
    size = sum(entry.bytes for entry in manifest.files.values())
    images = counts_text(sizes["train"], sizes["val"], sizes.get("test", 0))
    say(
        f"{printable(str(target))}: {images}, {len(plan.classes):,} classes, "
        f"{size / 1e6:,.1f} MB. Name it as DATA to train on it."
    )


def _plan(source: "Source", target: Path, shard_bytes: int) -> "Plan":
    """Find what is to be packed, and refuse a `target` that is not apart from it."""
    from ringdance.data.packs.overlap import refuse_inputs, refuse_listed_inputs
    from ringdance.data.packs.parquet import find_parquet, plan_parquet
    from ringdance.data.packs.plans import plan_files
    from ringdance.data.readers.source import find_files, reading

    with reading(source):
        named = (source.pack, source.path, source.train_dir, source.val_dir, source.val_labels)
        refuse_inputs(target, filter(None, (*named, source.test_dir, source.table.labels)))
        files = find_files(source)
        if files:
            for split in (files.train, files.val, files.test):
                refuse_listed_inputs(target, split)
            return plan_files(files, shard_bytes)
        parquet = find_parquet(source.path) if source.path else []
        if parquet:
            refuse_inputs(target, parquet)
            return plan_parquet(parquet, shard_bytes)
    problem = "holds nothing to pack" if source.path and source.path.exists() else "does not exist"
    raise UserError(
        f"{printable(str(source.path))} {problem}.\n"
        "Name class folders, a table of labels, a zip of those, ImageNet's tar files or parquet "
        "files. CIFAR needs no pack."
    )
