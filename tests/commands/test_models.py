import argparse

import pytest

from models import ZOO
from ringdance.commands import models as command
from utils import UserError


@pytest.fixture
def listing(capsys):
    def listing(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args(arguments)) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return listing


def test_the_table_has_both_sizes(listing):
    assert listing("resnet18")[2:] == [
        ["resnet18", "11,173,962", "555.4", "M", "11,689,512", "1,814.1", "M"]
    ]


def test_a_size_that_a_network_does_not_take_is_left_blank(listing):
    assert listing("inception_v3")[2][:4] == ["inception_v3", "-", "-", "23,834,568"]


def test_names_and_patterns(listing):
    assert listing("--names") == [[name] for name in ZOO]
    assert listing("--names", "dla*", "vit_b_*", "dla34") == [
        ["dla34"],
        ["dla60"],
        ["vit_b_16"],
        ["vit_b_32"],
    ]


def test_timm_patterns(listing):
    pytest.importorskip("timm")
    assert ["timm:convnext_tiny"] in listing("--names", "timm:convnext_t*")


@pytest.mark.parametrize(
    ("name", "message"), [("resnet19", "Did you mean resnet18"), ("zz*", "No network matches zz")]
)
def test_unknown_names_are_user_errors(listing, name, message):
    with pytest.raises(UserError, match=message):
        listing(name)
