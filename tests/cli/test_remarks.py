"""What a command says of a conversion from format 1, and of a checksum that does not match."""

from pathlib import Path

import pytest

from tenure import Runtime
from tenure.ledger.changes import ChangeTracker
from tests.cli.calls import TENANT, seats, tenure
from tests.released.pin import HERE, KEPT
from tests.released.test_stores import Store

pytestmark = pytest.mark.spec("CLI-6")

CONVERTED = (
    f"converted {'/'.join(KEPT)} from format 1 to 2; older versions of tenure can no longer open it"
)


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A store of format 1, in the folder that TENURE_STORE names, an hour after it was written."""
    unpacked = Store(HERE / "0.1.0", "folder-with-key", tmp_path)
    now_ms = unpacked.clock.wall_ms()
    monkeypatch.setattr(Runtime, "wall_ms", lambda _: now_ms)
    return unpacked


@pytest.mark.spec("COPY-20")
@pytest.mark.parametrize(
    "call",
    [
        ["sql", "select 1"],
        ["migrate", "--scripts", "scripts"],
        ["import", "scripts/1.sql", "--replace"],
        ["rollback", "--to", "4:1", "--yes"],
    ],
)
def test_a_command_that_converts_a_tenant_says_so_once(old, call):
    Path("scripts").mkdir()
    Path("scripts/1.sql").write_text("create table price (amount);")

    first = tenure(call[0], *KEPT, *call[1:])

    assert first.stderr.splitlines().count(CONVERTED) == 1
    assert "converted" not in first.stdout + tenure("sql", *KEPT, "select 1").output


@pytest.mark.spec("COPY-20")
def test_commands_that_take_no_lease_convert_nothing(old):
    before = old.names(KEPT), tenure("status").stdout

    for verb, *rest in (
        ["status", "--last-flush"],
        ["history"],
        ["verify"],
        ["export", "out.db"],
        ["sql", "select 1", "--read-only"],
        ["sql", "select 1", "--at", "4:1"],
        ["recover", "--dry-run"],
        ["recover", "--yes"],
        ["rekey"],
    ):
        assert "converted" not in tenure(verb, *KEPT, *rest).output

    assert (old.names(KEPT), tenure("status").stdout) == before


@pytest.mark.spec("COPY-27")
def test_a_checksum_mismatch_is_shown(shop, monkeypatch):
    start = ChangeTracker.__init__
    with monkeypatch.context() as patch:
        patch.setattr(
            ChangeTracker, "__init__", lambda self, right, *rest: start(self, right ^ 1, *rest)
        )
        told = tenure("compact", "acme", TENANT, "--yes").stderr

    assert f"tenure: checksum_mismatch: the copies of acme/{TENANT} " in told
    assert seats() == ["12A"]
