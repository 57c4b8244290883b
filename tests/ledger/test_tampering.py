"""Anybody else's hand on a live ledger's files ends the handle, and never leaves a hole."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import wraps

import pytest

from tenure import LimitError, TenantClosedError
from tenure.ledger import file
from tests.ledger.helpers import (
    add,
    after,
    files,
    instead_of,
    ledger_of,
    throw,
    xs,
)

pytestmark = pytest.mark.spec("LEDGER-2")

FRAME = 24 + 4096
MAIN, WAL = 0, 1


def keeping_the_time(change):
    @wraps(change)
    def tamper(path):
        before = path.stat()
        change(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return tamper


def overwrite(path, data, offset):
    with path.open("r+b") as opened:
        opened.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        opened.write(data)


def remove(path):
    path.unlink()


@keeping_the_time
def replace(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


@keeping_the_time
def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def touch(path):
    os.utime(path, ns=(0, 1))


def empty(path):
    os.truncate(path, 0)


def unsalt(path):
    overwrite(path, bytes(8), -FRAME + 8)


def unmark(path):
    overwrite(path, bytes(4), -FRAME + 4)


def assert_ends_with_nothing_lost(fleet, replica, tenant, expected=(1, 2, 3)):
    with pytest.raises(TenantClosedError):
        tenant.run(lambda db: add(db, 9))
    assert "released" in fleet.heard(replica)
    assert replica.open().run(xs) == list(expected)


@pytest.mark.parametrize("tamper", [remove, replace, cut, touch])
@pytest.mark.parametrize("which", [MAIN, WAL], ids=["main", "wal"])
def test_between_commits(fleet, replica, tenant, which, tamper):
    tamper(files(fleet)[which])
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_read_is_not_acknowledged_either(fleet, tenant):
    touch(files(fleet)[WAL])
    with pytest.raises(TenantClosedError):
        tenant.run(xs)


@pytest.mark.parametrize("tamper", [remove, replace, cut, empty, unsalt, unmark])
def test_between_a_commit_and_its_capture(fleet, replica, tenant, monkeypatch, tamper):
    after(monkeypatch, "COMMIT", lambda: tamper(files(fleet)[WAL]))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_touch_during_a_read_is_not_taken_for_a_commit(fleet, tenant, monkeypatch):
    after(monkeypatch, "COMMIT", lambda: touch(files(fleet)[WAL]))
    with pytest.raises(TenantClosedError):
        tenant.run(xs)


def test_a_commit_that_took_effect_and_then_raised(fleet, replica, tenant, monkeypatch):
    after(monkeypatch, "COMMIT", throw(sqlite3.OperationalError))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_commit_that_cannot_be_read_back(fleet, replica, tenant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", throw(OSError))
        with pytest.raises(TenantClosedError):
            tenant.run(lambda db: add(db, 4))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_before_a_snapshot(fleet, replica, tenant):
    touch(files(fleet)[MAIN])
    with pytest.raises(TenantClosedError):
        tenant.snapshot()
    assert "released" in fleet.heard(replica)


@pytest.mark.parametrize("tamper", [cut, touch])
def test_while_a_snapshot_is_read(fleet, tenant, tamper):
    image = ledger_of(tenant).pin()
    tamper(files(fleet)[MAIN])
    with pytest.raises(TenantClosedError):
        image.read(image.page_size * image.page_count, 0)


def test_a_short_read_is_no_image(tenant):
    image = ledger_of(tenant).pin()
    with pytest.raises(TenantClosedError):
        image.read(2, image.page_size * image.page_count - 1)


@pytest.mark.parametrize("tamper", [replace, cut])
def test_during_a_checkpoint(fleet, tenant, monkeypatch, tamper):
    after(monkeypatch, "PASSIVE", lambda: tamper(files(fleet)[MAIN]))
    with pytest.raises(TenantClosedError):
        ledger_of(tenant).pin()


def test_a_wal_that_stays_full_gives_no_image(tenant, monkeypatch):
    instead_of(monkeypatch, "TRUNCATE", lambda run: None)
    with pytest.raises(TenantClosedError):
        tenant.snapshot()


def test_a_wal_that_cannot_be_emptied_is_never_read_again(fleet, replica, tenant, monkeypatch):
    instead_of(monkeypatch, "TRUNCATE", throw(sqlite3.OperationalError))
    with pytest.raises(LimitError):
        tenant.snapshot()
    # SQLite writes this from the WAL's start, and past its old end.
    with pytest.raises(TenantClosedError):
        tenant.run(lambda db: add(db, bytes(40_000)))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_captured_commit_stands_whatever_its_checkpoint_finds(
    fleet, replica, tenant, monkeypatch
):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    after(monkeypatch, "COMMIT", lambda: touch(files(fleet)[MAIN]))
    tenant.run(lambda db: add(db, 4))
    assert_ends_with_nothing_lost(fleet, replica, tenant, [1, 2, 3, 4])


def test_another_connection_is_locked_out(fleet, tenant):
    with (
        closing(sqlite3.connect(files(fleet)[MAIN], timeout=0)) as outsider,
        pytest.raises(sqlite3.OperationalError, match="locked"),
    ):
        outsider.execute("pragma wal_checkpoint(truncate)")
    tenant.run(lambda db: add(db, 4))


@pytest.mark.realtime
def test_a_reader_that_gets_in_once_the_lock_is_dropped(fleet, replica, tenant):
    def read_from_outside():
        code = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], 0)"
        code += "; db.execute('select * from t').fetchall(); db.close()"
        command = [sys.executable, "-S", "-c", code, files(fleet)[MAIN]]
        return subprocess.run(command, capture_output=True).returncode == 0

    tenant.snapshot()
    tenant.run(lambda db: add(db, 4))
    assert not read_from_outside()
    files(fleet)[MAIN].read_bytes()  # closing any descriptor drops the process's lock
    assert read_from_outside()
    assert_ends_with_nothing_lost(fleet, replica, tenant, [1, 2, 3, 4])
