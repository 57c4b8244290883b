"""Reads the results of `mutmut run`, and the list of survivors that are accepted with a reason.

`python -m mutation.results` prints the survivors that are not listed, in the form of that list.
"""

import difflib
import functools
import hashlib
import json
import textwrap
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mutation.guard import ROOT
from mutation.trampolines import function_of
from mutation.verdict import RunVerdict

WORK = ROOT / ".mutants"
STAMP = "fingerprint"
KINDS = ("equivalent", "tuning")

EXIT_CODES = {RunVerdict.PASSED: 0, RunVerdict.FAILED: 1, RunVerdict.HUNG: 36, RunVerdict.ERROR: 35}
"""What mutmut shows as survived, killed, timeout and suspicious."""

_RUNNER = "plugin", "together", "trampolines", "verdict"
_VERDICTS = {code: verdict for verdict, code in EXIT_CODES.items()}


class Change(NamedTuple):
    """A mutant, identified by its edit, since mutmut's numbers shift when a function changes."""

    function: str
    old: str
    new: str


class FileOutcome(NamedTuple):
    """What became of mutmut's mutants of one source file."""

    killed: int
    hung: int
    survivors: Counter[Change]
    untested: list[str]


def fingerprint(root: Path) -> str:
    """A hash of every file that can change a verdict, by which stale results are noticed."""
    digest = hashlib.sha256()
    files = [*root.glob("src/**/*.py"), *root.glob("tests/**/*.py"), root / "pyproject.toml"]
    files += [path for name in _RUNNER for path in root.glob(f"mutation/{name}.py")]
    for path in sorted(files):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def staleness() -> str | None:
    if not (WORK / STAMP).exists():
        return "there are no results: run `mutmut run`"
    if (WORK / STAMP).read_text() != fingerprint(ROOT):
        return "the results are stale: run `rm -rf .mutants && mutmut run`"
    return None


def outcomes() -> dict[str, FileOutcome]:
    """The results, by source file."""
    found = {}
    for meta in sorted(WORK.glob("src/tenure/**/*.py.meta")):
        codes = json.loads(meta.read_text())["exit_code_by_key"]
        names = {verdict: [] for verdict in RunVerdict}
        for name, code in codes.items():
            names[_VERDICTS.get(code, RunVerdict.ERROR)].append(name)
        if codes:
            found[meta.relative_to(WORK / "src/tenure").as_posix().removesuffix(".meta")] = (
                FileOutcome(
                    killed=len(names[RunVerdict.FAILED]),
                    hung=len(names[RunVerdict.HUNG]),
                    survivors=Counter(_changes(meta.with_suffix(""), names[RunVerdict.PASSED])),
                    untested=names[RunVerdict.ERROR],
                )
            )
    return found


def listed() -> Counter[Change]:
    """The survivors that mutation/survivors/ accepts."""
    entries: Counter[Change] = Counter()
    for path in sorted((ROOT / "mutation" / "survivors").glob("*.toml")):
        for entry in tomllib.loads(path.read_text()).get("mutant", []):
            if sum(bool(entry.get(kind)) for kind in KINDS) != 1:
                raise SystemExit(f"{path.name}: {entry['function']} needs one reason, of {KINDS}")
            entries[Change(entry["function"], entry["old"], entry["new"])] += 1
    return entries


def is_listed(mutant: str, work: Path) -> bool:
    """Whether the lists accept a mutant, given by mutmut's name for it and its folder."""
    changes = _listed_by_function().get(_plain_name(mutant))
    file = work / "src" / f"{mutant.rpartition('.')[0].replace('.', '/')}.py"
    return bool(changes) and next(_changes(file, [mutant])) in changes


@functools.cache
def _listed_by_function() -> dict[str, set[Change]]:
    found: dict[str, set[Change]] = {}
    for change in listed():
        found.setdefault(change.function, set()).add(change)
    return found


def _plain_name(mutant: str) -> str:
    module, _, name = function_of(mutant).rpartition(".")  # x_name, or xǁClassǁname
    return f"{module.removeprefix('tenure.')}.{name[2:].replace('ǁ', '.')}"


@functools.lru_cache(1)  # mutmut hands over a file's mutants one after another
def _read(mutated: Path) -> tuple[list[str], dict[str, list[int]]]:
    spans = json.loads(Path(f"{mutated}.spans").read_text())["spans"]
    return mutated.read_text().splitlines(), spans


def _changes(mutated: Path, names: list[str]) -> Iterator[Change]:
    lines, spans = _read(mutated)

    def source(function: str) -> list[str]:
        start, end = spans[function]
        text = textwrap.dedent("\n".join(lines[start - 1 : end])).replace(function, "_")
        return [line.strip() for line in text.splitlines() if line.strip()]

    for name in names:
        mutant = name.rpartition(".")[2]
        original = f"{function_of(mutant)}__mutmut_orig"
        diff = list(difflib.ndiff(source(original), source(mutant)))
        old, new = (" ".join(d[2:] for d in diff if d.startswith(sign)) for sign in "-+")
        yield Change(_plain_name(name), old, new)


def as_toml(change: Change) -> str:
    fields = "".join(f"{key} = {json.dumps(value)}\n" for key, value in change._asdict().items())
    return f"[[mutant]]\n{fields}"


if __name__ == "__main__":
    results = outcomes().values()
    for change in (sum((r.survivors for r in results), Counter()) - listed()).elements():
        print(as_toml(change))
