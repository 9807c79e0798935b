import re
import shlex
from pathlib import Path

import pytest

from tests.cli.support import command
from tests.interface.listing import exported

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.name}-{n}")
    for page in PAGES
    for n, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_each_example_runs_and_prints(code, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "options", ["--size 32 --epochs 3", pytest.param("", marks=pytest.mark.full)]
)
def test_the_tutorial_goes_the_whole_way(options, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            done = command(*shlex.split(code + options * ("--weights" in code))[1:])
            assert done.returncode == 0, done.stderr
        else:
            exec(code, {})
    assert capsys.readouterr().out.splitlines()[-1] == "Bag"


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
