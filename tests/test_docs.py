"""The Python in the README and the manual runs, their links resolve, and their tables leave nothing out."""

import doctest
import re
from pathlib import Path

import pytest

import fusedloss
from fusedloss.catalog import FAMILIES
from tools import draw_curves

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page's blocks share one namespace. One that starts with `>>>` is a doctest."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": __name__}
    for block in FENCE.finditer(text):
        indent, language, code = block.groups()
        if language != "python":
            continue
        code, line = re.sub(f"(?m)^{indent}", "", code), text.count("\n", 0, block.start(3))
        if code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
            assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
            names.update(session.globs)
        else:
            # The blank lines make a traceback point at the page's own line.
            exec(compile("\n" * line + code, page, "exec"), names)


@every_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_public_name_is_in_the_manual():
    manual = "".join(prose(page) for page in PAGES[1:])
    spaces = fusedloss.functional, fusedloss.losses, fusedloss.special, fusedloss.testing
    assert not [name for space in spaces for name in space.__all__ if not re.search(rf"`(\w+\.)*{name}\b", manual)]


def test_the_picture_has_every_family():
    assert {axes.get_title().splitlines()[0] for axes in draw_curves.draw().axes} == set(FAMILIES)
