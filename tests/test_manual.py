"""The manual against the product: its commands, its examples, its links and its settings page."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from ringdance import commands
from ringdance.config.flags import parse_flags
from tests.support.launch import ROOT
from tests.support.pictures import CLASSES, TINY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def command_lines(page):
    text = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def test_the_settings_page_is_the_schemas():
    page = runpy.run_path(ROOT / "scripts/settings_page.py")["page"]()
    remedy = "run: python scripts/settings_page.py > docs/settings.md"
    assert (ROOT / "docs/settings.md").read_text() == f"{page}\n", remedy


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def test_every_command_line_is_understood():
    count = 0
    for words in (words for page in PAGES for words in command_lines(page)):
        if scripts := [n for n, word in enumerate(words) if re.fullmatch(r"main\w*\.py", word)]:
            parse_flags([word for word in words[scripts[0] + 1 :] if not word.startswith("[")])
        elif words[0] == "ringdance":
            parse_flags(commands.parse_arguments(words[1:]).trainer_flags)
        count += bool(scripts) or words[0] == "ringdance"
    assert count > 20


def test_the_page_on_using_a_run_works_as_it_is_written(call, tool, photos, capsys):
    page = ROOT / "docs/using.md"
    call(photos, TINY, "--epochs 1 --out checkpoints/folder-resnet18").succeeded()
    shutil.copytree(photos / "val", "new-photos")
    shutil.copy(photos / "val/bee/1_00.jpg", "picture.jpg")
    for _, *words in command_lines(page):
        tool(tuple(words)).succeeded()
    for example in blocks(page, "python"):
        exec(example, {})
    *listed, exported = capsys.readouterr().out.splitlines()
    assert len(listed) == 15 and exported in CLASSES
    assert f"bee/1_00.jpg,{exported}," in Path("labels.csv").read_text()
