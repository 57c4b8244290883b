"""Pins a release: records its public surface, and has it write small stores.

To pin a later release, run this from the project's root with that release's source first on the
path, and commit the new folder. The tests find it by themselves.

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src python -m tests.released.pin 0.2.0

A folder is never written again: a test that fails on one has found a broken promise.
0.1.0 is commit 58ffcb4.
"""

import json
import re
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import tenure
from tenure import operations
from tenure.stores import open_copy_store
from tenure.testing import ManualRuntime
from tests.released import surface

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
STORES = "folder", "folder-with-key", "file"

KEPT, FORGOTTEN = ("acme", "t-" + "a" * 32), ("acme", "t-" + "b" * 32)
OLD_KEY, NEW_KEY = bytes(range(32)), bytes(range(32, 64))
# More than one chunk of a snapshot holds, and next to nothing once compressed.
FILLER = bytes(range(251)) * 4500
MERGED_COMMITS = 130

_IMPORT = re.compile(r"from (tenure[\w.]*) import (.+)")
_DOTTED = re.compile(r"\btenure(?:\.\w+)+")


def settings_of(store, root):
    """A router's arguments for the store of that name under `root`."""
    if store == "file":
        leases, copies = f"sqlite:{root / 'leases.db'}", f"file:{root / 'copies'}"
        return {"store": leases, "copies": copies, "key": NEW_KEY, "workdir": root / "work"}
    key = None if store == "folder-with-key" else NEW_KEY
    return {"store": root / "data", "copies": root / "data", "key": key}


def note(number):
    return number, f"note {number}: naïve ☃", number / 4, bytes([number % 256])


def history_of(router):
    def told(point):
        return [*point.position, point.time.isoformat()]

    return [
        {
            "first": told(period.first),
            "last": told(period.last),
            "until": period.until and period.until.isoformat(),
            "epochs": [[told(first), told(last)] for first, last in period.epochs],
            "snapshots": [told(each) for each in period.snapshots],
        }
        for period in operations.history(router, *KEPT).periods
    ]


def write_store(store, root):
    """Returns what the store must hold. The notes are counted here, not read back."""
    clock, settings = ManualRuntime(), settings_of(store, root)
    notes, points = [], {}

    def router(key):
        clock.advance(1)
        return tenure.Router(**settings | {"key": key}, runtime=clock, ttl=60)

    def add(tenant, *numbers):
        for number in numbers:
            with tenant.transaction() as db:
                db.execute("insert into note values (?, ?, ?, ?)", note(number))
            notes.append(number)

    def mark(router, name):
        point = operations.locate(router, *KEPT)
        points[name] = {"position": point.position, "time": point.time.isoformat()}
        points[name]["notes"] = list(notes)
        clock.advance(1)

    with router(OLD_KEY) as first:
        tenant = first.open_tenant(*KEPT)
        with tenant.transaction() as db:
            db.execute("create table note (id integer primary key, body, share, mark)")
            db.execute("create table filler as select ? as data", (FILLER,))
        add(tenant, 1, 2)
        mark(first, "before any snapshot")
        tenant.snapshot()
        add(tenant, 3)
        mark(first, "after a snapshot")
        first.open_tenant(*FORGOTTEN).run(lambda db: db.execute("create table secret (body)"))

    with router(OLD_KEY) as second:
        tenant = second.open_tenant(*KEPT)
        add(tenant, 4)
        mark(second, "before the mistake")
        tenant.run(lambda db: db.execute("delete from note"))
        notes.clear()
        add(tenant, 5)
        mark(second, "on the branch")
        operations.rollback(second, *KEPT, points["before the mistake"]["position"])
        notes[:] = points["before the mistake"]["notes"]

    with router(OLD_KEY) as third:
        tenant = third.open_tenant(*KEPT)
        add(tenant, 6)
        mark(third, "inside the merge")
        add(tenant, *range(7, 6 + MERGED_COMMITS))
        # As a backup would keep them, for the test to bring back.
        with closing(open_copy_store(settings["copies"])) as copies:
            backup = {name: copies.get(name).hex() for name in copies.list("/".join(FORGOTTEN))}
        (root / "backup.json").write_text(json.dumps(backup))
        third.forget(*FORGOTTEN)

    new_key = settings["key"]
    if new_key is None:
        # Only an empty folder is sure to be given a key.
        with tempfile.TemporaryDirectory(dir=root) as empty, tenure.Router(empty):
            key_file = Path(empty, "key").rename(settings["store"] / "key")
        new_key = bytes.fromhex(key_file.read_text())
    with router([new_key, OLD_KEY]) as rotating:
        assert [(each.changed, each.problem) for each in operations.rekey(rotating)] == [
            (True, None)
        ]

    with router(settings["key"]) as last:
        tenant = last.open_tenant(*KEPT)
        add(tenant, 200)
        mark(last, "newest")
        tenant.abandon()
        return {"epoch": tenant.epoch, "history": history_of(last), "points": points}


def write_json(path, entries):
    """One entry a line, so that the file can be read and searched."""
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def documented_names():
    project = surface.SOURCE.parent.parent
    for page in project / "README.md", *project.glob("docs/**/*.md"), *project.glob("docs/**/*.py"):
        text = "" if page.stem == "evidence" else page.read_text()
        yield from _DOTTED.findall(text)
        for module, names in _IMPORT.findall(text):
            yield from (f"{module}.{name.strip()}" for name in names.split(","))


def without_owner(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def pin(version):
    public = surface.describe()
    missed = {name for name in documented_names() if not {name, f"logger {name}"} & public.keys()}
    assert not missed, f"the manual names {missed}, which no __all__ holds"
    folder = HERE / version
    folder.mkdir()
    write_json(folder / "surface.json", public)
    contents = []
    for store in STORES:
        with tempfile.TemporaryDirectory() as root:
            contents.append(write_store(store, Path(root)))
            # An archive keeps the modes and the empty folders, which git would not.
            with tarfile.open(folder / f"{store}.tar.gz", "w:gz") as archive:
                archive.add(root, ".", filter=without_owner)
    assert all(each == contents[0] for each in contents)
    write_json(folder / "contents.json", contents[0])


if __name__ == "__main__":
    pin(*sys.argv[1:])
