"""The manual against the product: its commands, its examples, its links and its settings page."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from ringdance import commands
from ringdance.config.flags import parse_flags
from tests.support.backbones import write_repository
from tests.support.identities import write_identities
from tests.support.launch import BIN, ROOT, launch
from tests.support.pictures import CLASSES, TINY
from tests.support.runs import summary

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def sessions(page):
    """Each command of the page's console blocks, with the output that is shown for it."""
    text = "".join(blocks(page, "console"))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)


def command_lines(page):
    text = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    text += "\n".join(command for command, _ in sessions(page))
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


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_every_command_line_is_understood():
    count = 0
    for words in (words for page in PAGES for words in command_lines(page)):
        if scripts := [n for n, word in enumerate(words) if re.fullmatch(r"main\w*\.py", word)]:
            parse_flags([word for word in words[scripts[0] + 1 :] if not word.startswith("[")])
        elif words[0] == "ringdance":
            parse_flags(commands.parse_arguments(words[1:]).trainer_flags)
        count += bool(scripts) or words[0] == "ringdance"
    assert count > 20


def test_the_pages_on_using_a_run_work_as_they_are_written(call, tool, photos, capsys):
    page = ROOT / "docs/using.md"
    call(photos, TINY, "--epochs 1 --out checkpoints/folder-resnet18").succeeded()
    shutil.copytree(photos / "val", "new-photos")
    shutil.copy(photos / "val/bee/1_00.jpg", "picture.jpg")
    for _, *words in command_lines(ROOT / "docs/reports.md") + command_lines(page):
        tool(tuple(words)).succeeded()
    for example in blocks(page, "python"):
        exec(example, {})
    *listed, exported = capsys.readouterr().out.splitlines()
    assert len(listed) == 15 and exported in CLASSES
    assert f"bee/1_00.jpg,{exported}," in Path("labels.csv").read_text()


def test_the_page_on_embeddings_goes_from_folders_to_a_search(call, tool, capsys):
    page = ROOT / "docs/embeddings.md"
    write_identities(Path("identities"), range(30))
    write_identities(Path("gallery"), range(40, 44), count=1)
    write_identities(Path("new-pictures"), range(40, 45), count=1)
    train, gallery, new, *_, export = command_lines(page)
    call(tuple(train[2:]), "--epochs 2 --precision fp32").succeeded()
    for words in (gallery, new, export):
        tool(tuple(words[1:])).succeeded()
    search, in_python, _ = blocks(page, "python")
    exec(search, {})
    found = capsys.readouterr().out.splitlines()
    assert found[:4] == [
        f"new-pictures/id0{n}/{n}-0.png gallery/id0{n}/{n}-0.png" for n in range(40, 44)
    ]
    exec(in_python, {})
    assert len(capsys.readouterr().out.splitlines()) == len(found) == 5


def test_the_readmes_python_example_learns():
    names = {}
    exec(blocks(ROOT / "README.md", "python")[0], names)
    assert names["result"].summary["val"]["top1"] > 30  # Guessing gives 10.


@pytest.mark.slow
@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(monkeypatch):
    page = ROOT / "docs/tutorial.md"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    exec(blocks(page, "python")[0], {})
    places = {name: BIN / name for name in ("python", "horovodrun", "ringdance")}
    places |= {name: ROOT / name for name in ("main.py", "main_horovod.py")}
    for command, shown in sessions(page):
        outcome = launch([places.get(word, word) for word in command.split()]).succeeded()
        # Figures depend on the machine, so only the first word of each line is compared.
        printed = re.sub(r"^\[\S+:", "", outcome.out + outcome.err, flags=re.MULTILINE)
        assert first_words(shown) <= first_words(printed), command
    assert summary("checkpoints/shapes")["world_size"] == 2
    assert Path("report.html").exists()


def test_the_tutorial_goes_from_a_table_to_an_int8_file(call, tool, photos):
    weights = ("--weights", write_repository("repo", initializer_range=0.05))
    rows = [f"{file},{file.parent.name}" for file in sorted(photos.glob("*/*/*.jpg"))]
    Path("labels.csv").write_text("\n".join(["image,label", *rows]))
    audit, probe, export = command_lines(ROOT / "docs/tutorial.md")[2:5]
    tool(tuple(audit[1:]), weights).succeeded()
    assert ", 0 of them from the cache" not in call(tuple(probe[2:]), weights).succeeded().out
    assert "100.00% with int8" in tool(tuple(export[1:])).succeeded().out
    assert Path("audit.html").exists() and Path("mine.onnx").exists()


def first_words(text):
    return set(re.findall(r"^ *(\S+)", text, re.MULTILINE))
