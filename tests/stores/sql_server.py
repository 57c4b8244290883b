"""A fake SQL server on a SQLite file, to test the code that MySQL and PostgreSQL share.

The SQL of each real server is tested against that server in tests/servers.
"""

import os
import re
import sqlite3
from contextlib import closing

from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, FORMAT
from tenure.stores.servers.database import SqlResult, refused
from tenure.stores.servers.dialects import SqlDialect
from tenure.testing import ManualRuntime

UNSYNCED = Hazard("nothing is synced")
TRIGGERS = {
    "start in any epoch": "AFTER INSERT ON tenure_lease WHEN NEW.epoch <> 0",
    "skip an epoch": "AFTER UPDATE ON tenure_lease WHEN NEW.epoch > OLD.epoch + 1",
    "be deleted": "AFTER DELETE ON tenure_lease",
}

_META = (
    "CREATE TABLE IF NOT EXISTS tenure_meta (name PRIMARY KEY, value)",
    f"INSERT OR IGNORE INTO tenure_meta VALUES ('format', '{FORMAT}'), ('id', hex(random()))",
)
_LEASES = (
    """CREATE TABLE tenure_lease (name PRIMARY KEY, epoch DEFAULT 0, owner, address,
        expires_ms DEFAULT 0, floor DEFAULT 0, watermark_epoch DEFAULT 0,
        watermark_sequence DEFAULT 0)""",
    *(
        f"CREATE TRIGGER '{name}' {when} BEGIN SELECT RAISE(ABORT, 'no'); END"
        for name, when in TRIGGERS.items()
    ),
    "INSERT INTO tenure_meta VALUES ('leases', 'ready')",
)
_COPIES = (
    "CREATE TABLE tenure_copy (name PRIMARY KEY, data)",
    "INSERT INTO tenure_meta VALUES ('copies', 'ready')",
)
_ASSIGN = ", ".join(f"{column} = excluded.{column}" for column in COLUMNS.split(", "))

DIALECT = SqlDialect(
    now_ms="now_ms()",
    is_standby="is_standby()",
    has_standby="has_standby()",
    begin="BEGIN -- within {url.timeout_s} s",
    commit=("COMMIT",),
    lock_leases="INSERT OR IGNORE INTO tenure_lease (name) VALUES {values}",
    write_leases=f"""INSERT INTO tenure_lease ({COLUMNS}) VALUES {{values}}
        ON CONFLICT (name) DO UPDATE SET {_ASSIGN}""",
    put_copy="INSERT OR IGNORE INTO tenure_copy VALUES (%s, %s)",
    find_meta="SELECT 1 FROM sqlite_master WHERE name = 'tenure_meta'",
    lock_schema="SELECT 'the lock on the schema'",
    schema={"leases": _META + _LEASES, "copies": _META + _COPIES},
    repairs={},
    grants={},
    script="".join,
    hazards={"1": UNSYNCED, "0": Hazard("this is not so")},
)


class FakeSqlServer:
    """Records each statement, and lets a test set its clock and its role in replication."""

    def __init__(self, path):
        self.path = path
        self.clock = ManualRuntime()
        self.is_standby = self.has_standby = False
        self.connections = []
        self.sent = []
        """Each statement, as its connection, its text and its parameters."""
        self.writing_commits = 0
        """The transactions that changed a row: only those would wait for a standby."""
        self.hooks = {}
        """What happens once, before the next statement that holds a text."""

    def connect(self, url):
        self.connections.append(_FakeSqlConnection(self, url))
        return self.connections[-1]

    def sql(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            return db.execute(statement).fetchall()

    def verbs(self):
        """The first word of each statement since this was last asked."""
        words = " ".join(sql.split()[0] for _, sql, _ in self.sent)
        self.sent.clear()
        return words

    def used_by(self, call, *arguments):
        """The connection that ends this call."""
        call(*arguments)
        return self.sent[-1][0]


class _FakeSqlConnection:
    """A `SqlConnection` to the fake server. Its socket is a pipe that never has input."""

    def __init__(self, server, url):
        self.url = url
        self.is_closed = False
        self._server = server
        self._silence = os.pipe()
        self._db = sqlite3.connect(
            server.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        self._db.execute("PRAGMA synchronous = OFF")
        self._db.create_function("now_ms", 0, server.clock.wall_ms)
        self._db.create_function("is_standby", 0, lambda: server.is_standby)
        self._db.create_function("has_standby", 0, lambda: server.has_standby)

    def execute(self, sql, parameters=()):
        self._server.sent.append((self, sql, [*parameters]))
        for text in [text for text in self._server.hooks if text in sql]:
            self._server.hooks.pop(text)()
        if sql.startswith("BEGIN"):
            self._changes_before = self._db.total_changes
        if sql == "COMMIT":
            if not self._db.in_transaction:  # which a server allows
                return SqlResult((), 0)
            self._server.writing_commits += self._db.total_changes > self._changes_before
        try:
            cursor = self._db.execute(re.sub("%s", "?", sql), parameters)
        except sqlite3.IntegrityError as error:
            raise refused(self.url, str(error)) from None
        return SqlResult(cursor.fetchall(), cursor.rowcount)

    def fileno(self):
        return self._silence[0]

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self._db.close()
            for end in self._silence:
                os.close(end)
