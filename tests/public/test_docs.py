"""The Python in the README and the manual runs, their links resolve, and their tables leave nothing out."""

import doctest
import re
from pathlib import Path

import mpmath as mp
import pytest
from PIL import Image

import fusedloss
from tools import draw_curves

from ..families import TEXTBOOK

ROOT = Path(__file__).parents[2]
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


def test_the_committed_picture_shows_every_family_as_the_textbook_has_it():
    figure = draw_curves.draw()
    with Image.open(ROOT / "docs" / "curves.png") as picture:
        assert picture.info["Description"] == draw_curves.titles(figure), "run python -m tools.draw_curves"
    shown = set()
    for axes in figure.axes:
        name, settings = axes.get_title().split("\n")
        shown.add(name)
        parameters = [float(value) for value in re.findall(r"=([^,]+)", settings)]

        def textbook(r, name=name, parameters=parameters):
            return TEXTBOOK[name][0](r, *parameters)

        _, rho, psi = (line.get_xydata()[7::97].tolist() for line in axes.lines)
        assert [y for _, y in rho] == pytest.approx([float(textbook(r)) for r, _ in rho])
        assert [y for _, y in psi] == pytest.approx([float(mp.diff(textbook, r)) for r, _ in psi])
    assert shown == set(TEXTBOOK)
