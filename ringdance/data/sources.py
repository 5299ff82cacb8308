"""From what a user names (a path, a data set, or nothing) to data in memory."""

from dataclasses import dataclass
from pathlib import Path

from ringdance.data.cifar import read_cifar
from ringdance.data.cifar_layouts import find_copy
from ringdance.data.download import download
from ringdance.data.generated import demo_data, synthetic_data
from ringdance.data.images import ImageData
from utils import UserError

DEFAULT_FOLDER = Path("data")
_OFFICIAL_SITE = "https://www.cs.toronto.edu/~kriz"
_ARCHIVES = {
    "cifar10": ("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


@dataclass(frozen=True)
class Source:
    """`class_count`, `image_size` and `synthetic_count` shape synthetic data only."""

    path: Path | None = None
    dataset: str | None = None
    mirror: str | None = None
    mirror_checksum: str | None = None
    class_count: int = 10
    image_size: int = 32
    synthetic_count: int = 10_000

    @property
    def location(self) -> Path | None:
        """Where the files are looked for, or None for data that the program makes."""
        return None if self.dataset in ("demo", "synthetic") else self.path or DEFAULT_FOLDER


def load_data(source: Source, show_bar: bool = False) -> ImageData:
    if source.location:
        try:
            return _load_cifar(source, source.location, show_bar)
        except OSError as error:
            raise UserError(
                f"{error.filename or source.location} cannot be read: {error.strerror or error}.\n"
                "Check its permissions, or copy the data to a place that you can read."
            ) from error
    if source.path:
        raise UserError(
            f"--dataset {source.dataset} is made by the program, but {source.path} was named too.\n"
            "Leave out one of the two."
        )
    if source.dataset == "demo":
        return demo_data()
    return synthetic_data(source.synthetic_count, source.class_count, source.image_size)


def _load_cifar(source: Source, path: Path, show_bar: bool) -> ImageData:
    is_default = source.path is None
    dataset = source.dataset or ("cifar10" if is_default else None)
    copy = find_copy(path, dataset) if path.exists() else None
    # A path that does not exist is more likely a slip than a wish to download 170 MB.
    may_download = is_default or source.mirror or (dataset and path.is_dir())
    if copy is None and may_download and not path.is_file():
        name, checksum = _ARCHIVES[dataset or "cifar10"]
        url = f"{(source.mirror or _OFFICIAL_SITE).removesuffix(name).rstrip('/')}/{name}"
        download(url, path / name, source.mirror_checksum or checksum, show_bar)
        copy = find_copy(path / name, dataset)
    if copy is not None:
        return read_cifar(copy)
    if not path.exists():
        raise UserError(
            f"The data {path} does not exist.\n"
            "Correct the path. To download into it, make the folder and add --dataset cifar10."
        )
    raise UserError(
        f"No CIFAR-10 or CIFAR-100 was found in {path}.\n"
        "Name an archive such as cifar-10-python.tar.gz, or the folder that holds it or its "
        "unpacked files. To download into a folder, add --dataset cifar10 or cifar100."
    )
