import contextlib
import io

import pytest

import main
from tests.support.launch import Outcome
from tests.support.pictures import write_classes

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
