import doctest
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

import plait
from plait.train.tasks import TASKS
from tests.cli.support import inside
from tests.interface.listing import exported
from tests.support import configured

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# An example starts with a python block, and each py block goes on from the one before.
BLOCK = re.compile(r"```(python|py)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def examples(page):
    found = []
    for language, code, shown in BLOCK.findall(page.read_text()):
        found += [[]] * (language == "python")
        found[-1].append((code, shown))
    return found


EXAMPLES = [
    pytest.param(blocks, id=f"{page.name}-{n}")
    for page in PAGES
    for n, blocks in enumerate(examples(page))
    if page.name != "tutorial.md"
]


def check_block(code, shown, names, capsys):
    exec(code, names)
    printed = capsys.readouterr().out
    assert shown, "every example shows what it prints"
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("blocks", EXAMPLES)
def test_each_example_prints_what_its_page_shows(blocks, capsys, tmp_path, monkeypatch):
    """A target's table fixes every bit, whatever processor runs it."""
    monkeypatch.chdir(tmp_path)
    plait.seed(0)
    with configured(target="avx2"), mock.patch.dict(TASKS):
        names = {}
        for code, shown in blocks:
            check_block(code, shown, names, capsys)


@pytest.mark.parametrize(
    "options", ["--size 32 --epochs 2", pytest.param("", marks=pytest.mark.full)]
)
def test_the_tutorial_goes_the_whole_way(options, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text()
    blocks, names = iter(examples(ROOT / "docs/tutorial.md")[0]), {}
    for language, line in re.findall(r"```(sh|python|py)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            inside(*shlex.split(line + options * ("--weights" in line))[1:])
        else:
            check_block(*next(blocks), names, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings]


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    names = {path.rpartition(".")[2].removesuffix("_backward") for path in exported()}
    assert names - words == set()
