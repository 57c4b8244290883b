"""The Python examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import tenure
from models.defaults import ACME, ALICE
from mutation.source import SOURCE, definitions_in
from tenure.replica.handle import TRANSITIONS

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


def test_the_architecture_page_names_real_files_functions_and_transitions():
    page = ROOT / "docs" / "architecture.md"
    text = page.read_text()
    links = re.findall(r"\[`(\w+\.\w+|[a-z_]+)`\]\((.+?)\)", text)
    drawn = re.findall(r'(?:\["|, )([\w/]+\.py)', text)

    assert len(links) > 30
    for function, path in links:
        assert function in [each.name for each in definitions_in(page.parent / path)]
    assert drawn
    assert [path for path in drawn if not (SOURCE / path).exists()] == []
    assert re.findall(r"(\w+) --> (\w+):", text) == [
        (state.name, following.name) for state in TRANSITIONS for following in TRANSITIONS[state]
    ]
