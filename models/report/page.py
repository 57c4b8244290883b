"""The page's Markdown."""

import re
from collections.abc import Iterator
from pathlib import Path

from models.report.evidence import NEEDED, STRONGEST_FIRST, TESTED, TaggedTest
from models.traces import Counterexample
from mutation.guard import Guard

_ASSUMPTION = re.compile(r"ASSUME-")
_LIMIT = re.compile(r"LIMIT-|[A-Z][A-Z\d]*-L\d")


def problems(
    statements: dict[str, str], checks: dict[str, list[TaggedTest]], guards: list[Guard]
) -> list[str]:
    named = {*checks, *(guard.requirement for guard in guards)}
    checked = {name for name, each in checks.items() if any(c.kind != NEEDED for c in each)}
    return [
        *(f"{name} has no check" for name in _requirements(statements) if name not in checked),
        *(f"{name} is not in spec/" for name in sorted(named - statements.keys())),
    ]


def render(
    statements: dict[str, str],
    checks: dict[str, list[TaggedTest]],
    guards: list[Guard],
    counterexamples: dict[str, list[Counterexample]],
) -> str:
    def kinds(name: str) -> list[str]:
        found = {check.kind for check in checks.get(name, ())}
        return [kind for kind in (*STRONGEST_FIRST, NEEDED) if kind in found]

    def table(ids: re.Pattern, status: str) -> Iterator[str]:
        yield "| Id | Statement | Status |\n| --- | --- | --- |"
        for name, text in statements.items():
            if ids.match(name):
                pinned = f", pinned by {_files(checks[name])}" if name in checks else ""
                yield f"| {name} | {_relinked(text)} | {status}{pinned} |"

    lines = [Path(__file__).with_name("preface.md").read_text()]
    lines += ["## Assumed", "", *table(_ASSUMPTION, "assumed"), ""]
    lines += ["## Known limits", "", *table(_LIMIT, "limit"), ""]
    lines += ["## Requirements", "", "| Strongest evidence, for some clause | Requirements |"]
    lines.append("| --- | --- |")
    for kind in STRONGEST_FIRST:
        names = [name for name in _requirements(statements) if kinds(name)[:1] == [kind]]
        lines.append(f"| {kind} | {', '.join(f'[{n}](#{n.lower()})' for n in names)} |")
    for name in _requirements(statements):
        lines += ["", f"### {name}", "", _relinked(statements[name]), ""]
        for kind in kinds(name):
            lines.append(f"- **{kind}**: {_links([c for c in checks[name] if c.kind == kind])}")
        lines += [_guard(guard) for guard in guards if guard.requirement == name]
    for source, found in counterexamples.items():
        lines += ["", f"## {source}"]
        for example in found:
            lines += ["", *diagram(example)]
    return "\n".join(lines) + "\n"


def diagram(example: Counterexample) -> Iterator[str]:
    parties = list(dict.fromkeys(party for step in example.steps for party in step[:2]))
    alias = {party: f"p{number}" for number, party in enumerate(parties)}
    yield f"### {example.guard[0].upper()}{example.guard[1:]}\n"
    yield f"Breaks [{example.requirement}](#{example.requirement.lower()}): {example.violation}\n"
    yield "```mermaid\nsequenceDiagram"
    for party in parties:
        yield f"    participant {alias[party]} as {_plain(party)}"
    for source, target, text in example.steps:
        arrow = "Note over " if source == target else f"{alias[source]}->>"
        yield f"    {arrow}{alias[target]}: {_plain(text)}"
    yield "```"


def _requirements(statements: dict[str, str]) -> list[str]:
    return [name for name in statements if not (_ASSUMPTION.match(name) or _LIMIT.match(name))]


def _links(checks: list[TaggedTest]) -> str:
    if checks[0].kind == TESTED:
        return _files(checks)
    return ", ".join(f"[{_words(check.name)}](../{check.path})" for check in checks)


def _files(checks: list[TaggedTest]) -> str:
    return ", ".join(f"[{path}](../{path})" for path in sorted({c.path for c in checks}))


def _guard(guard: Guard) -> str:
    path, _, name = guard.check.partition("::")
    caught_by = f"[{_words(name.partition('[')[0]) or path}](../{path})"
    return f"- broken guard [{guard.name}](../src/tenure/{guard.path}), caught by {caught_by}"


def _words(test_name: str) -> str:
    return test_name.removeprefix("test_").replace("_", " ")


def _relinked(text: str) -> str:
    """A link between pages of spec/, as seen from docs/."""
    return re.sub(r"\]\((\w+\.md)", r"](../spec/\1", text)


def _plain(text: str) -> str:
    """Mermaid ends a line at `;` or `#`, and takes these codes for them."""
    return re.sub(r"[;#<>]", lambda found: f"#{ord(found[0])};", text)
