"""Each section of docs/runbook.md, on a folder that has its symptom."""

import re
import shutil

import pytest

from tenure import Router
from tests.fleet import book
from tests.operations.pages import DOCS, commands, make_shop, run
from tests.operations.support import IDS, damage

_, *PARTS = re.split(r"^## (.*)\n", (DOCS / "runbook.md").read_text(), flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def nothing(folder):
    pass


def restore_the_leases(folder):
    backup = shutil.copy(folder / "leases.db", folder.parent)
    for seat in "14A", "14B":
        with Router(folder) as router:
            router.open_tenant(*IDS).run(book(seat))
    shutil.copy(backup, folder)


# What brings each symptom about, and what its commands then print, in order.
CASES = {
    "A tenant is refused with `LeaseHeldError`": (nothing, r"free .* 1:3 .*Z"),
    "Wrong data was written": (nothing, r" 3\n.* 2\n.*--to 1:3\nrolled back to 1:3"),
    "An open fails with `CopyDamagedError`": (
        lambda folder: damage(folder, "segment"),
        r"3 does not verify.*through 1:3, would be lost.*recovered: to 1:2.* 2\n",
    ),
    "`verify` names an object, but the tenant opens": (
        lambda folder: damage(folder, "snapshot"),
        r"snapshot.* does not verify.* ok\n",
    ),
    "Opens fail with `StoreMismatchError` after the lease store was restored": (
        restore_the_leases,
        r"every known flush can be saved.*recovered: to 3:1.* ok: ",
    ),
    "The lease store is lost": (
        lambda folder: (folder / "leases.db").unlink(),
        r"recovered: to 1:3.* ok: .* free ",
    ),
    "A key must be changed, or an open fails with `WrongKeyError`": (nothing, r"rekeyed.* ok: "),
    "Someone asks for their data to be erased": (nothing, r"now starts at 3:1"),
    "A metric is off": (nothing, r"ok"),
}


def test_every_section_is_run():
    assert list(SECTIONS) == list(CASES)


@pytest.mark.realtime
@pytest.mark.slow
@pytest.mark.spec("OPS-14")
@pytest.mark.parametrize("symptom", CASES)
def test_its_commands_do_what_it_says(tmp_path, symptom):
    cause, printed = CASES[symptom]
    make_shop(folder := tmp_path / "data")
    cause(folder)
    key = (folder / "key").read_text().strip()

    output = run(commands(SECTIONS[symptom]), tmp_path, TENURE_STORE=str(folder), TENURE_KEY=key)

    assert re.search(printed, output, re.DOTALL), output
