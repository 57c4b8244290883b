"""Stores that releases wrote open whole. pin.py tells what was done to each."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from datetime import datetime

import pytest

import tenure
from tenure import operations
from tenure.stores import open_copy_store
from tenure.testing import ManualRuntime
from tests.fleet import pack_early
from tests.released import pin
from tests.released.pin import FILLER, FORGOTTEN, KEPT, note

pytestmark = pytest.mark.spec("COPY-20")


class Store:
    """An unpacked copy, an hour after it was written."""

    def __init__(self, release, name, root):
        with tarfile.open(release / f"{name}.tar.gz") as archive:
            # Set here and not as an argument, which the first releases of Python 3.11 lack.
            archive.extraction_filter = lambda entry, _: entry
            archive.extractall(root)
        self.root = root
        self.contents = json.loads((release / "contents.json").read_text())
        self.notes = self.contents["points"]["newest"]["notes"]
        self.settings = pin.settings_of(name, root)
        self.clock = ManualRuntime()
        self.clock.advance(3600)

    def router(self, **settings):
        return tenure.Router(**self.settings | settings, runtime=self.clock)

    def copies(self):
        return closing(open_copy_store(self.settings["copies"]))

    def names(self, tenant):
        with self.copies() as copies:
            return sorted(copies.list("/".join(tenant)))

    def exported(self, router, at=None):
        router.export(*KEPT, self.root / "export.db", at=at, replace=True)
        with closing(sqlite3.connect(self.root / "export.db")) as db:
            return notes_in(db)


@pytest.fixture(
    params=[(release, name) for release in pin.RELEASES for name in pin.STORES],
    ids=lambda each: f"{each[0].name} {each[1]}",
)
def store(request, tmp_path):
    return Store(*request.param, tmp_path / "store")


def notes_in(db):
    """The notes' numbers, once every value in the ledger is found right."""
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert db.execute("select data = ? from filler", (FILLER,)).fetchall() == [(1,)]
    rows = db.execute("select * from note order by id").fetchall()
    assert rows == [note(number) for number, *_ in rows]
    return [number for number, *_ in rows]


def problems(router):
    return [(each.tenant_id, each.problems) for each in operations.verify(router)]


def test_the_past_can_be_read(store):
    with store.router() as router:
        history = pin.history_of(router)

        assert history == store.contents["history"]
        branch, line = history
        assert (bool(branch["until"]), line["until"]) == (True, None)
        assert [len(branch["epochs"]), len(line["epochs"])] == [2, 2]
        assert problems(router) == [(KEPT[1], ())]
        assert store.exported(router) == store.notes
        for point in store.contents["points"].values():
            assert store.exported(router, tuple(point["position"])) == point["notes"]
        mistake = store.contents["points"]["on the branch"]
        assert store.exported(router, datetime.fromisoformat(mistake["time"])) == [5]


def test_it_opens_whole_and_writing_goes_on(store):
    events = []
    with store.router(on_event=events.append) as router:
        tenant = router.open_tenant(*KEPT, create=False)

        assert tenant.epoch == store.contents["epoch"] + 1
        assert tenant.run(notes_in) == store.notes == [1, 2, 3, 4, *range(6, 136), 200]
        tenant.run(lambda db: db.execute("insert into note values (?, ?, ?, ?)", note(201)))
    assert [event.skipped for event in events if event.kind == "restored"] == [()]

    with store.router() as router:
        assert router.open_tenant(*KEPT).run(notes_in) == [*store.notes, 201]
        mistake = store.contents["points"]["on the branch"]
        operations.rollback(router, *KEPT, tuple(mistake["position"]))
        assert router.open_tenant(*KEPT).run(notes_in) == [5]
        assert problems(router) == [(KEPT[1], ())]


def import_an_export(store, router):
    store.exported(router)
    router.import_ledger(*KEPT, store.root / "export.db", replace=True)


def recover_from_a_lost_base(store, router):
    with store.copies() as copies:
        copies.delete(max(name for name in store.names(KEPT) if name.endswith("/base")))
    assert operations.recover(router, *KEPT).lost_through is None


VERBS = {
    "open": lambda _, router: router.open_tenant(*KEPT).snapshot(),
    "rollback": lambda _, router: operations.rollback(router, *KEPT, "0s"),
    "import": import_an_export,
    "recover": recover_from_a_lost_base,
    "rekey": lambda _, router: all(each.changed for each in operations.rekey(router)),
}


@pytest.fixture(params=pin.RELEASES, ids=lambda release: release.name)
def mixed(request, tmp_path, monkeypatch):
    """A released store that has gone on in today's format, with a pack in an archive."""
    pack_early(monkeypatch, 2)
    store = Store(request.param, "folder", tmp_path / "store")
    store.settings["archive"] = f"file:{tmp_path / 'archive'}"
    with store.router() as router:
        tenant = router.open_tenant(*KEPT)
        for number in 201, 202, 203:
            with tenant.transaction() as db:
                db.execute("insert into note values (?, ?, ?, ?)", note(number))
    store.past = [
        (point["position"], point["notes"]) for point in store.contents["points"].values()
    ]
    store.past.append(((tenant.epoch, 2), [*store.notes, 201, 202]))
    store.notes = [*store.notes, 201, 202, 203]
    assert len([*tmp_path.glob("archive/**/pack-*")]) == 1
    return store


@pytest.mark.parametrize("verb", VERBS)
def test_a_history_of_both_formats_stays_whole_under_each_verb(mixed, verb):
    with mixed.router(key=[bytes(32), pin.NEW_KEY] if verb == "rekey" else pin.NEW_KEY) as router:
        VERBS[verb](mixed, router)

        assert router.open_tenant(*KEPT).run(notes_in) == mixed.notes
        for position, notes in mixed.past:
            assert mixed.exported(router, tuple(position)) == notes
        assert problems(router) == [(KEPT[1], ())]


def test_a_compact_and_a_forget_leave_nothing_of_either_format(mixed, tmp_path):
    def left():
        archived = (path.name for path in tmp_path.glob("archive/acme/**/*") if path.is_file())
        names = *archived, *(name.rpartition("/")[2] for name in mixed.names(KEPT))
        return sorted(name.partition("-")[0] for name in names if "." not in name)

    with mixed.router() as router:
        router.open_tenant(*KEPT).compact()
        assert left() == ["archive", "base", "base", "merge", "merge", "snapshot", "snapshot"]
        assert mixed.exported(router) == mixed.notes

        router.forget(*KEPT)
        assert left() == []


def test_its_chunked_snapshots_and_its_merge_are_what_is_read(store):
    names = store.names(KEPT)
    snapshots = [name for name in names if re.search(r"/snapshot-[\d-]+$", name)]
    assert len(snapshots) == 3
    assert all(f"{name}.000000" in names for name in snapshots)
    [merge] = [name for name in names if "/merge-" in name]
    # An unreadable merge would go unseen, as its segments would serve instead.
    with store.copies() as copies:
        merged = f"{merge.partition('/merge-')[0]}/segment-{64:016}"
        assert merged in names
        copies.delete(merged)

    with store.router() as router:
        assert store.exported(router) == store.notes


def test_the_key_from_before_the_rotation_opens_nothing(store):
    with pytest.raises(tenure.WrongKeyError), store.router(key=pin.OLD_KEY) as router:
        router.open_tenant(*KEPT)


def test_the_forgotten_tenant_stays_forgotten_even_if_its_copies_come_back(store):
    assert store.names(FORGOTTEN) == []
    with store.copies() as copies:
        for name, data in json.loads((store.root / "backup.json").read_text()).items():
            copies.put_if_absent(name, bytes.fromhex(data))
    assert len(store.names(FORGOTTEN)) == 2

    with store.router() as router:
        assert [each.tenant_id for each in router.tenants()] == [KEPT[1]]
        with pytest.raises(tenure.UnknownTenantError):
            router.open_tenant(*FORGOTTEN, create=False)
        with router.open_tenant(*FORGOTTEN).transaction() as db:
            assert db.execute("select * from sqlite_master").fetchall() == []
