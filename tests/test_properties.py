"""Seeded properties: any input gives the right result or a clear error, and nothing else."""

import contextlib
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringdance.config.checking import check_layer
from ringdance.config.files import format_config, read_config, recipe_names
from ringdance.config.resolve import Ranks, resolve_new
from ringdance.config.settings import Options, Settings
from ringdance.data.files.label_files import read_labels
from ringdance.data.order import BatchPlan, epoch_order, epoch_views
from ringdance.data.readers.source import Source, find_files
from ringdance.data.readers.sources import load_data
from ringdance.optim.schedule import learning_rate
from tests.support.cifar_files import pack, pictures, write_cifar
from utils import UserError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)
numbers = st.one_of(st.integers(-2, 300), st.integers(), st.floats(), st.floats(0, 1))
words = st.sampled_from([*recipe_names(), "muon", "adam", "linear", "step", "1,2", "0:1,2:0", "3m"])
values = st.one_of(
    numbers, numbers, words, st.booleans(), st.text(max_size=5), st.lists(numbers, max_size=3)
)


@contextlib.contextmanager
def clear_errors():
    try:
        yield
    except UserError as error:
        cause, _, remedy = str(error).partition("\n")
        assert cause and remedy


@st.composite
def damage(draw):
    """A function from a file's content to a damaged one."""
    at = draw(st.one_of(st.floats(0, 1), st.floats(0, 0.02), st.floats(0.98, 1)))
    dropped, new = draw(st.sampled_from([0, 1, 1, 4, 50, 10**9])), draw(st.binary(max_size=4))

    def damaged(content):
        place = int(at * len(content))
        return content[:place] + new + content[place + dropped :]

    return damaged


@contextlib.contextmanager
def changed(file, change):
    original = file.read_bytes()
    file.write_bytes(change(original))
    try:
        with clear_errors():
            yield
    finally:
        file.write_bytes(original)


@settings(seeded, max_examples=600)
@given(
    st.dictionaries(st.sampled_from(sorted(Options.model_fields)), values, max_size=2),
    st.integers(1, 9),
)
def test_settings_are_refused_or_survive_their_own_config_file(typed, ranks):
    resolved = None
    with clear_errors():
        resolved = resolve_new(check_layer(typed), Ranks(ranks)).settings
    if resolved:
        Path("config.toml").write_text(format_config(resolved), "utf-8")
        assert Settings(**read_config(Path("config.toml"))) == resolved
        assert all(
            learning_rate(resolved, share * resolved.epochs) >= 0 for share in (0, 0.5, 0.999)
        )


@seeded
@given(damage())
def test_a_damaged_config_is_refused_or_read_as_it_stands(change):
    (file := Path("config.toml")).write_text('arch = "lenet"\nepochs = 12\nmomentum = 0.5\n')
    with changed(file, change):
        found = read_config(file)
        assert found == tomllib.loads(file.read_text("utf-8-sig"))


@seeded
@given(st.integers(0, 2**32 - 1), st.integers(0, 10**4), st.integers(1, 500), st.integers(1, 5))
def test_an_epoch_is_a_permutation_and_repeats_are_distinct_views(seed, epoch, count, repeats):
    order, views = epoch_order(seed, epoch, count), epoch_views(seed, epoch, count, repeats)
    assert sorted(order) == list(range(count)) and len(set(views)) == count
    assert (views % count == np.repeat(order, repeats)[:count]).all()


@seeded
@given(st.integers(1, 40), st.integers(0, 3000), st.integers(1, 300))
def test_ranks_and_passes_cut_a_batch_evenly_and_in_order(ranks, more, largest):
    plan = BatchPlan(ranks + more, largest, ranks)
    parts = [plan.positions(rank) for rank in range(ranks)]
    assert [at for own in parts for one in own for at in one] == list(range(ranks + more))
    assert {len(own) for own in parts} == {plan.passes}
    assert np.ptp([sum(map(len, own)) for own in parts]) <= 1
    assert max(len(one) for own in parts for one in own) <= largest


@pytest.mark.parametrize("form", ["python", "binary", "archive"])
def test_damaged_cifar_files(tmp_path, form):
    """Plain files have no checksum, so a changed pixel passes. Their structure must hold."""
    path = write_cifar(tmp_path, 10, 2, binary=form == "binary")
    files = sorted(path.iterdir())
    if form == "archive":
        files = [path := pack(path, tmp_path / "packed" / "cifar-10-python.tar.gz")]

    @seeded
    @given(st.sampled_from(files), damage())
    def check(file, change):
        with changed(file, change):
            data = load_data(Source(path))
            for split in (data.train, data.val):
                assert split.images.shape == (len(split), 32, 32, 3)
                assert 0 <= split.labels.min() <= split.labels.max() < len(data.classes)
            if form == "archive":
                assert (
                    data.train.images.permute(0, 3, 1, 2).numpy() == pictures(10, 10, 1)[0]
                ).all()
                assert data.classes == [f"class{number}" for number in range(10)]

    check()


@seeded
@given(damage(), st.sampled_from([",", ";", "\t", " "]), st.sampled_from(["utf-8", "utf-16"]))
def test_a_damaged_label_file_mislabels_nothing(change, separator, encoding):
    truth = {
        f"{name}.jpg": label for name, label in (("oak", "tree"), ("emu", "bird"), ("cod", "fish"))
    }
    text = "".join(f"{name}{separator}{label}\n" for name, label in truth.items())
    (file := Path("labels.csv")).write_text(text, encoding)
    with changed(file, change):
        assert read_labels(file, list(truth), truth.values()) == list(truth.values())


def test_a_damaged_pack_is_refused_or_lists_what_was_packed(tool, photos):
    tool("data pack -j 0", photos, "pack").succeeded()

    def listed():
        data = find_files(Source(Path("pack")))
        return data.classes, [(s.spread(len(s)), s.labels.tolist()) for s in (data.train, data.val)]

    sound = listed()

    @seeded
    @given(st.sampled_from(sorted(Path("pack").iterdir())), damage())
    def check(file, change):
        with changed(file, change):
            assert listed() == sound

    check()
