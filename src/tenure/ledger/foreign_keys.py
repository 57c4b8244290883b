"""Makes `PRAGMA foreign_keys` work in a transaction, where SQLite silently ignores it (LEDGER-11).

tenure begins a transaction at the first statement of any kind, even a read. The caller did not ask
for that, and expects the pragma to work. There are three cases:

- Nothing is written yet. The transaction is rolled back and begun again with the new setting. The
  transaction lock is held throughout, so nobody else can write in between.
- Something is written. The setting *waits* for the transaction's end. Until then, a change to a
  table on either side of a foreign key is refused, as it would run under the wrong setting.
- The caller sent its own BEGIN or SAVEPOINT. The pragma is ignored, as in SQLite.
"""

from contextlib import closing

from tenure.forking import ForkSafeConnection
from tenure.ledger.raw_connection import RawConnection
from tenure.ledger.statements import StatementKind, words_of

WITH_SAVEPOINT = "tenure_with"
"""The savepoint of `with db:` in a block, which is tenure's and not the caller's."""

_MEMORY = ":memory:"
_GET = "PRAGMA foreign_keys"
_SET = "PRAGMA foreign_keys = {:d}"
_GET_DEFERRED = "PRAGMA defer_foreign_keys"
_SET_DEFERRED = "PRAGMA defer_foreign_keys = {:d}"
_SAVE = f"SAVEPOINT {WITH_SAVEPOINT}"
_WRITES = StatementKind.OTHER, StatementKind.RETURNING
_CHILDREN_AND_PARENTS = """SELECT t.name, k."table"
    FROM (SELECT type, name, 'main' AS home FROM main.sqlite_master
        UNION ALL SELECT type, name, 'temp' FROM sqlite_temp_master) t,
        pragma_foreign_key_list(t.name, t.home) k
    WHERE t.type = 'table'"""


class ForeignKeySwitch:
    """Tracks the `foreign_keys` setting through one SQLite transaction, from BEGIN to its end."""

    def __init__(self, raw: RawConnection) -> None:
        self._raw = raw
        self._changes_at_start = raw.db.total_changes
        self._may_have_written = False
        self._savepoints: list[str] = []
        self._waiting: int | None = None
        self.begun_by_caller = False

    def before_statement(self, kind: StatementKind) -> None:
        """Before a statement: note a write, and tell the authorizer which tables to refuse."""
        if kind in _WRITES:
            self._may_have_written = True
            self._raw.blocked_tables = set() if self._waiting is None else self._keyed_tables()

    def after_statement(self, sql: str, kind: StatementKind) -> None:
        """After a statement that succeeded: apply the pragma, or track the open savepoints."""
        if kind is not StatementKind.FOREIGN_KEYS:
            self._track_savepoint(sql)
        elif not self.begun_by_caller and set(self._savepoints) <= {WITH_SAVEPOINT}:
            self._switch(sql)

    def may_have_written(self) -> bool:
        # A SELECT can write too, through a function of a virtual table.
        return self._may_have_written or self._raw.db.total_changes != self._changes_at_start

    def end(self) -> None:
        """Once the transaction is over: apply the setting that was waiting, if there is one."""
        self._raw.blocked_tables = set()
        if self._waiting is not None:
            self._raw.execute_internal(_SET.format(self._waiting))

    def _keyed_tables(self) -> set[str]:
        """The tables on either side of a foreign key, in lower case."""
        raw = self._raw.db
        # The caller's text factory might turn the names into something other than `str`.
        theirs, raw.text_factory = raw.text_factory, str
        pairs = self._raw.execute_internal(_CHILDREN_AND_PARENTS)
        raw.text_factory = theirs
        return {name.lower() for pair in pairs for name in pair}

    def _track_savepoint(self, sql: str) -> None:
        words = words_of(sql)
        verb, name = words[0], words[-1]
        # RELEASE and ROLLBACK TO also end every savepoint that was made after the one they name.
        while verb != "savepoint" and self._savepoints and self._savepoints.pop() != name:
            pass
        if verb != "release":
            self._savepoints.append(name)

    def _switch(self, sql: str) -> None:
        """Apply the pragma by restarting the transaction, or after a write make it wait."""
        raw = self._raw
        [(now,)] = raw.execute_internal(_GET)
        wanted = _setting_after(sql, now if self._waiting is None else self._waiting)
        if wanted == now:
            self._waiting = None
        elif self.may_have_written():
            self._waiting = wanted
        else:
            # The rollback resets `defer_foreign_keys` and ends the savepoints, so restore both.
            [(deferred,)] = raw.execute_internal(_GET_DEFERRED)
            restart = "ROLLBACK", _SET.format(wanted), "BEGIN", _SET_DEFERRED.format(deferred)
            for step in (*restart, *[_SAVE] * len(self._savepoints)):
                raw.execute_internal(step)


def _setting_after(sql: str, before: int) -> int:
    """The setting that `sql` leaves. On and off have many spellings, so let SQLite parse it."""
    with closing(ForkSafeConnection(_MEMORY)) as db:
        db.execute(_SET.format(before))
        db.execute(sql)
        after: int = db.execute(_GET).fetchone()[0]
        return after
