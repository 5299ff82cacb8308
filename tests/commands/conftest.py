import contextlib
import io
import shutil

import pytest

import main
from ringdance.commands import bench
from tests.support.launch import Outcome
from tests.support.pictures import TINY, write_classes, write_splits

# A formula, markup, and a name that needs quotes in CSV.
ODD_CLASSES = ("=1+1", "<b>bée", 'a, "cat"')


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A folder with `photos` and a `run` on them that errs now and then. Tests leave it alone."""
    home = tmp_path_factory.mktemp("trained")
    write_classes(home / "photos/train", 8, ODD_CLASSES)
    write_classes(home / "photos/val", 5, ODD_CLASSES, seed=1)
    first, second = (home / "photos/val" / name for name in ODD_CLASSES[:2])
    (first / "0_04.jpg").rename(second / "mislabelled.jpg")
    (first / "0_00 broken.jpg").write_bytes(b"no picture")
    flags = "-a quicknet --stem small --image-size 24 -b 6 --epochs 4 --optimizer adam --tta flip"
    words = [home / "photos", flags, "--lr 0.01 --val-batch-size 4 --out", home / "run"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr("ringdance.data.files.list_cache.cache_home", lambda: home / "cache")
        assert main.main(Outcome.words(words)) == 0
    return home


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A folder with nine images in `data`, and a `run` on them that loads quickly."""
    home = tmp_path_factory.mktemp("small")
    write_splits(home / "data", 2, 1, size=(40, 30))
    words = [home / "data", TINY, "--epochs 2 --cpu-kernels off -j 0 --out", home / "run"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        assert main.main(Outcome.words(words)) == 0
    return home


@pytest.fixture
def copied(small):
    """Copies `data` and `run` into the working folder."""
    for name in ("data", "run"):
        shutil.copytree(small / name, name)


@pytest.fixture
def measured(monkeypatch):
    """Gives `ringdance bench` a made-up timing, so that it launches nothing."""

    def measure(launch, what, steps, flags):
        settings = {"arch": "lenet", "image_size": 32, "dataset": "synthetic"}
        settings |= {"precision": "fp32", "strategy": "allreduce"}
        row = {"ranks": 1, "images_per_second": steps, "uses_workers": True}
        return row | {"device": "cpu", "settings": settings, "versions": {}}

    monkeypatch.setattr(bench, "measure", measure)
