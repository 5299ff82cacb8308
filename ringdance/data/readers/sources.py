"""From what a user names (a path, a data set, or nothing) to a run's data."""

from pathlib import Path
from typing import NamedTuple

from ringdance.data.files.file_list import FileData
from ringdance.data.files.passed_over import why_no_images
from ringdance.data.files.zips import ZipPath, as_place
from ringdance.data.images import ImageData
from ringdance.data.own.dataset_data import dataset_data
from ringdance.data.own.survey import Surveys, survey_datasets
from ringdance.data.packs.parquet import find_parquet
from ringdance.data.readers.cifar import read_cifar
from ringdance.data.readers.cifar_layouts import find_copy
from ringdance.data.readers.download import download, is_damaged_download
from ringdance.data.readers.generated import demo_data, synthetic_data
from ringdance.data.readers.small_images import (
    fits_in_memory,
    into_memory,
    reframed,
    size_if_small,
    small_size,
)
from ringdance.data.readers.source import (
    CIFAR,
    DEFAULT_FOLDER,
    Source,
    find_files,
    is_own_dataset,
    reading,
)
from ringdance.data.splits import Data
from ringdance.utils import UserError

__all__ = ["DEFAULT_FOLDER", "Found", "Source", "find_data", "load_data"]

_OFFICIAL_SITE = "https://www.cs.toronto.edu/~kriz"
_ARCHIVES = {
    "cifar10": ("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


class Found(NamedTuple):
    """What is known of the data before it is loaded. `small_size` is that of small images."""

    files: FileData | None
    small_size: int | None = None
    datasets: Surveys | None = None


def find_data(source: Source) -> Found:
    """List the image files, or find a user's `Dataset`s, and look at a few images."""
    if is_own_dataset(source.dataset):
        surveys = survey_datasets(source)
        if surveys.tensor_shape:
            return Found(None, size_if_small([surveys.tensor_shape[1:]]), surveys)
        return Found(None, size_if_small(surveys.present[0].sides, source.frame), surveys)
    files = find_files(source)
    return Found(files, small_size(files, source.decoding, source.frame) if files else None)


def load_data(
    source: Source,
    show_bar: bool = False,
    found: Found | None = None,
    cores: int = 1,
    default_classes: list[str] | None = None,
) -> Data:
    """Make the data ready. Large images stay on disk, and small ones are decoded on `cores`.

    `default_classes` are for a user's `Dataset` that names none.
    """
    files, size, datasets = found or find_data(source)
    if datasets:
        return dataset_data(datasets, default_classes, source.open_set)
    if files and size:  # The recipe or the weights may have changed the frame since.
        size = small_size(files, source.decoding, source.frame)
    if files and size and fits_in_memory(files, size, source.frame):
        return into_memory(files, size, source.decoding, source.max_broken, cores, source.frame)
    if files:
        return files
    if source.location:
        with reading(source):
            return reframed(_load_cifar(source, source.location, show_bar), source.frame)
    if source.path:
        raise UserError(
            f"--dataset {source.dataset} is made by the program, but {source.path} was named too.\n"
            "Leave out one of the two."
        )
    if source.dataset == "demo":
        return reframed(demo_data(), source.frame)
    width = source.frame.at(source.image_size).width
    return synthetic_data(source.synthetic_count, source.class_count, source.image_size, width)


def _load_cifar(source: Source, path: Path, show_bar: bool) -> ImageData:
    is_default = source.path is None
    dataset = source.dataset or ("cifar10" if is_default else None)
    if dataset not in (None, *CIFAR):
        raise _no_data(path, dataset)
    name, checksum = _ARCHIVES[dataset or "cifar10"]
    # A path that does not exist is more likely a slip than a wish to download 170 MB.
    may_download = is_default or source.mirror or (dataset and path.is_dir())
    try:
        copy = find_copy(path, dataset) if path.exists() else None
    except UserError:
        if not (may_download and source.may_download and is_damaged_download(path / name)):
            raise
        copy = None
    if copy is None and may_download and not path.is_file():
        if not source.may_download:
            raise UserError(
                f"CIFAR is not in {path} yet, and this call downloads nothing.\n"
                "Name the data, or let a run download it: --stop-after-steps 0 does no more."
            )
        url = f"{(source.mirror or _OFFICIAL_SITE).removesuffix(name).rstrip('/')}/{name}"
        download(url, path / name, source.mirror_checksum or checksum, show_bar)
        copy = find_copy(path / name, dataset)
    if copy is not None:
        return read_cifar(copy)
    raise _no_data(path, dataset)


def _no_data(path: Path, dataset: str | None) -> UserError:
    if path.is_symlink() and not path.exists():
        return UserError(f"The data {path} is a link that leads nowhere.\nCorrect the link.")
    if isinstance(as_place(path), ZipPath) and not as_place(path).exists():
        return UserError(f"The zip has no folder {path}.\nCorrect the path, or name the zip alone.")
    if not as_place(path).exists():
        return UserError(
            f"The data {path} does not exist.\n"
            "Correct the path. To download into it, make the folder and add --dataset cifar10."
        )
    if find_parquet(path):
        return UserError(
            f"{path} holds parquet files, from which single images cannot be read quickly.\n"
            f"Run `ringdance data pack {path} PACK` once, and train on PACK."
        )
    cifar = " No CIFAR-10 or CIFAR-100 was found in it either." if dataset in (None, *CIFAR) else ""
    return UserError(
        f"{path} holds no folders of images.{why_no_images(as_place(path))}{cifar}\n"
        "Name a folder or zip with class folders or with a table of labels, a pack, or CIFAR or "
        "its archive. Unpack other archives. To download CIFAR into a folder, add --dataset "
        "cifar10 or cifar100."
    )
