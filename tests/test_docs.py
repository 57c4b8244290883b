"""The Python examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import tenure
from models.defaults import ACME, ALICE

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("spec/*.md")])
BLOCK = re.compile(r"(<!-- not run: .+ -->\n+)?```python\n((?s:.*?))```")


def pages(keep=lambda text: True):
    found = [page for page in PAGES if keep(page.read_text())]
    return pytest.mark.parametrize("page", found, ids=[str(p.relative_to(ROOT)) for p in found])


@pages(BLOCK.search)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tenure.Router(tmp_path / "given") as router:
        given = {"router": router, "tenant": router.open_tenant(ACME, ALICE), "tenure": tenure}
        names = {"__name__": __name__, **({} if page.name == "README.md" else given)}
        for not_run, source in BLOCK.findall(page.read_text()):
            code = compile(source, page.name, "exec")
            if not not_run:
                exec(code, names)


@pages()
def test_every_relative_link_has_its_target(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_manual():
    manual = "".join(p.read_text() for p in ROOT.glob("docs/*.md") if p.stem != "evidence")

    assert [name for name in tenure.__all__ if not re.search(rf"`[\w.]*{name}\b", manual)] == []
