"""Making a router: its settings, stores, keys and folders."""

import fcntl
import os
import sqlite3
import tempfile

import pytest

from models.defaults import ACME, ALICE, KEY, TTL
from models.world import START_MS, VirtualRuntime, World
from tenure import Router, TenantClosedError, UsageError, WrongKeyError, operations
from tenure.keys import folder_keys
from tenure.replica import workdir
from tests.fleet import book, descriptors, seats


def mode(path):
    return path.stat().st_mode & 0o777


def round_trip(*args, **kwargs):
    with Router(*args, **kwargs) as router:
        tenant = router.open_tenant(ACME, ALICE)
        tenant.run(book(f"in epoch {tenant.epoch}"))
        return tenant.run(seats)


@pytest.mark.spec("ROUTE-14")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, -0.001) for name in ("rpo", "retain", "busy_timeout", "drain_timeout", "margin")],
        *[(name, 0) for name in ("snapshot_interval", "idle_timeout", "max_open", "ttl")],
        ("rpo", float("inf")),
        ("rpo", "1"),
        ("max_open", 1.5),
        ("max_open", True),
        ("max_ledger_bytes", (1 << 16) - 1),
        ("foreign_keys", "off"),
        ("address", ""),
        ("key", "00" * 32),
        ("key", bytes(31)),
        ("key", []),
        ("key", [KEY, None]),
        ("on_event", "print"),
    ],
)
def test_a_wrong_setting_is_named_and_nothing_is_made(tmp_path, name, value):
    with pytest.raises(UsageError, match=f"^{name} must"):
        Router(tmp_path / "data", **{name: value})

    assert os.listdir(tmp_path) == []


@pytest.mark.spec("ROUTE-14")
def test_the_least_settings_are_taken(fleet):
    fleet.replica(rpo=0, retain=0, busy_timeout=0, drain_timeout=0).open().release()


@pytest.mark.spec("ROUTE-14")
def test_an_async_listener_is_refused(tmp_path):
    async def listener(event): ...

    with pytest.raises(UsageError, match="on_event"):
        Router(tmp_path, on_event=listener)


@pytest.mark.spec("ROUTE-14")
def test_a_store_object_must_have_the_methods_and_a_partner(fleet):
    with pytest.raises(UsageError, match=r"^store must .* lacks identity\(\)"):
        Router(fleet.copies, copies=fleet.copies, key=KEY)
    with pytest.raises(UsageError, match=r"^copies must .* lacks put_if_absent\(\)"):
        Router(fleet.leases, copies=fleet.leases, key=KEY)
    with pytest.raises(UsageError, match="copies= is needed"):
        Router(fleet.leases, key=KEY)


@pytest.mark.spec("ROUTE-13")
def test_the_embedded_folder_holds_everything_and_makes_its_own_key(tmp_path):
    folder = tmp_path / "new" / "data"
    before = os.listdir("/dev/fd")

    with Router(folder) as router:
        router.open_tenant(ACME, ALICE).run(book("12A"))
        [ledger] = (folder / "work").rglob("*.db")
        private = ledger.parents[2]
        assert (mode(folder / "key"), mode(folder / "work"), mode(private)) == (0o600, 0o700, 0o700)
        assert ledger.parents[1].name.startswith(f"{ACME}.{ALICE}.")

    assert os.listdir("/dev/fd") == before
    assert round_trip(str(folder)) == ["12A", "in epoch 2"]


@pytest.mark.spec("ROUTE-13")
def test_elsewhere_ledgers_lie_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    with Router(
        f"sqlite:{tmp_path}/leases.db", copies=f"file:{tmp_path}/copies", key=KEY
    ) as router:
        router.open_tenant(ACME, ALICE)
        assert len(list(tmp_path.glob("tenure-replica-*/*/*/*.db"))) == 1

    assert os.listdir(tmp_path / "copies" / ACME) == [ALICE]


@pytest.mark.spec("ROUTE-14")
def test_the_stores_that_a_router_opens_run_on_its_runtime(tmp_path, monkeypatch):
    world = World()
    router = Router(tmp_path, runtime=VirtualRuntime(world))
    tenant = router.open_tenant(ACME, ALICE)
    [info] = router.tenants()
    assert info.record.expires_ms == START_MS + TTL * 1000

    with (tmp_path / "copies.db.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        writer = world.start(tenant.run, book("12A"))
        assert not writer.done
    writer.result()
    router.close()


@pytest.mark.spec("ROUTE-14", "COPY-29")
def test_so_does_its_archive_which_it_also_closes(tmp_path):
    world, before = World(), descriptors()
    router = Router(tmp_path, archive=tmp_path / "archive", runtime=VirtualRuntime(world))
    tenant = router.open_tenant(ACME, ALICE)

    with (tmp_path / "archive/copies.db.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        snapshot = world.start(tenant.snapshot)
        assert not snapshot.done
    snapshot.result()
    router.close()

    assert descriptors() <= before


@pytest.mark.spec("COPY-16")
def test_keys_come_from_the_argument_or_the_environment(tmp_path, monkeypatch):
    url, new = f"sqlite:{tmp_path}/leases.db", bytes(32)
    with pytest.raises(UsageError, match="tenure keygen"):
        Router(url)
    round_trip(url, key=KEY)
    monkeypatch.setenv("TENURE_KEY", new.hex())
    with pytest.raises(WrongKeyError):
        round_trip(url)

    monkeypatch.setenv("TENURE_KEY", f"{new.hex()}, {KEY.hex().upper()}\n")
    round_trip(url)

    assert round_trip(url, key=[new]) == ["in epoch 1", "in epoch 3", "in epoch 4"]


@pytest.mark.spec("ROUTE-12", "ROUTE-14")
@pytest.mark.parametrize("text", ["", "secret", "ab" * 31, "ab" * 32 + ","])
def test_a_malformed_key_is_refused_and_not_quoted(tmp_path, monkeypatch, text):
    (tmp_path / "key").write_text(text)
    with pytest.raises(UsageError, match=r"key must hold keys of 64 hex digits, with commas \w+$"):
        Router(tmp_path)

    monkeypatch.setenv("TENURE_KEY", text)
    with pytest.raises(UsageError, match=r"^TENURE_KEY must hold") as raised:
        Router(tmp_path)
    assert raised.value.__context__ is None


@pytest.mark.spec("LEDGER-8")
@pytest.mark.parametrize("settings", [{}, {"foreign_keys": False}])
def test_foreign_keys_are_on_unless_switched_off(fleet, settings):
    tenant = fleet.replica(**settings).open()
    on = tenant.run(lambda db: db.execute("pragma foreign_keys").fetchone()[0])

    assert on == (not settings)


@pytest.mark.spec("ROUTE-13")
def test_dead_replicas_folders_are_swept_and_live_ones_are_left(fleet, tenant, tmp_path):
    for name in "tenure-replica-dead", "somebody-elses":
        (fleet.workdir / name).mkdir()
        sqlite3.connect(fleet.workdir / name / "ledger.db").close()
    (fleet.workdir / "tenure-replica-link").symlink_to(fleet.workdir / "somebody-elses")
    before = len(os.listdir("/dev/fd"))

    fleet.replica()

    assert len(os.listdir("/dev/fd")) == before + 1
    assert not (fleet.workdir / "tenure-replica-dead").exists()
    assert (fleet.workdir / "somebody-elses" / "ledger.db").exists()
    tenant.run(book("12A"))


@pytest.mark.spec("ROUTE-13")
def test_a_folder_swept_before_it_is_locked_is_made_anew(fleet, monkeypatch):
    real, swept = fcntl.flock, []

    def flock(descriptor, how):
        if not swept:
            swept.extend(fleet.workdir.iterdir())
            swept[0].rmdir()
        real(descriptor, how)

    monkeypatch.setattr(workdir.fcntl, "flock", flock)

    fleet.replica().open().run(book("12A"))
    assert swept[0] not in fleet.live_ledgers()[0].parents


@pytest.mark.spec("ROUTE-14")
def test_a_workdir_that_cannot_be_used_is_refused(fleet, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="workdir"):
        fleet.replica(workdir=tmp_path / "file")

    def refuse(*_):
        raise OSError

    monkeypatch.setattr(workdir.fcntl, "flock", refuse)
    with pytest.raises(UsageError, match="local disk"):
        fleet.replica()


@pytest.mark.spec("ROUTE-13")
def test_a_relative_workdir_survives_a_change_of_directory(fleet, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: str(tmp_path))
        replica = fleet.replica(workdir="a/b")

    replica.open()
    assert list((tmp_path / "a" / "b").rglob("*.db"))


@pytest.mark.spec("LEDGER-9")
def test_a_ledger_may_grow_to_2_gib_by_default(fleet, tenant):
    limit = "select * from pragma_page_size, pragma_max_page_count"
    [(size, count)] = tenant.run(lambda db: db.execute(limit).fetchall())

    assert size * count == 2 << 30


@pytest.mark.spec("FILE-1")
@pytest.mark.parametrize("left", ["leases.db", "copies.db"])
def test_a_folder_that_holds_tenants_never_gets_a_fresh_key(tmp_path, left):
    round_trip(tmp_path, key=KEY)
    for lost in {"leases.db", "copies.db"} - {left}:
        (tmp_path / lost).unlink()

    with pytest.raises(UsageError, match="holds tenants, but there is no key; set TENURE_KEY"):
        Router(tmp_path)

    assert not (tmp_path / "key").exists()


@pytest.mark.spec("FILE-1")
def test_a_new_folder_gets_no_fresh_key_for_old_copies_elsewhere(tmp_path):
    copies = f"file:{tmp_path}/copies"
    round_trip(tmp_path / "lost", copies=copies)

    with pytest.raises(UsageError, match="holds tenants"):
        Router(tmp_path / "new", copies=copies)


@pytest.mark.spec("FILE-1")
def test_a_folder_whose_tenants_are_all_forgotten_makes_a_key(tmp_path):
    with Router(tmp_path, key=KEY) as router:
        router.open_tenant(ACME, ALICE)
        router.forget(ACME, ALICE)

    assert round_trip(tmp_path) == ["in epoch 3"]


@pytest.mark.spec("FILE-1")
def test_a_key_that_another_replica_makes_meanwhile_is_used(tmp_path):
    def another_starts():
        round_trip(tmp_path)
        return True

    [key] = folder_keys(tmp_path, another_starts)

    assert round_trip(tmp_path, key=key) == ["in epoch 1", "in epoch 2"]


@pytest.mark.spec("FILE-3")
@pytest.mark.parametrize("then", ["nothing", "its parent goes", "a stranger takes its name"])
def test_a_cleaner_may_remove_an_idle_replicas_folder(fleet, replica, then):
    [folder] = fleet.workdir.iterdir()
    folder.rmdir()
    if then == "its parent goes":
        fleet.workdir.rmdir()
    elif then == "a stranger takes its name":
        folder.mkdir()
    before = len(os.listdir("/dev/fd"))

    tenant = replica.open()
    fleet.replica().close()  # whose sweep must find the new folder locked
    tenant.run(book("12A"))

    assert folder not in fleet.live_ledgers()[0].parents
    tenant.release()
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.spec("FILE-4")
def test_a_folder_that_cannot_be_written_has_its_workdir_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        "tenure.replica.replica.is_writable", lambda path: path != tmp_path / "data"
    )

    with Router(tmp_path / "data"):
        assert [path.parent for path in tmp_path.rglob("tenure-replica-*")] == [tmp_path]


@pytest.mark.spec("FILE-3")
def test_a_call_that_outlives_its_router_makes_no_new_folder(fleet, replica):
    replica.open().release()
    replica.copies.on("list", replica.close)

    with pytest.raises(TenantClosedError, match="router is closed"):
        operations.diagnose(replica, ACME, ALICE)

    assert os.listdir(fleet.workdir) == []
