"""Runs one script on a real router, through its public calls, and reports the outcomes as facts.

A script is a list of verbs, such as `open write / &tick release`. `ScriptRunner` has a method for
each verb, and promises.py defines the facts.

- `/` ends the set-up, which runs before any race.
- `&verb` runs beside the rest of the script, and starts at any later moment.
- `verb!` runs while no call can reach the copy store.
- `rollback:2.1` passes a position to its verb.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import tenure
from models.exploration.promises import (
    ChecksumMismatch,
    Ended,
    EpochPromise,
    Forgotten,
    LedgerRead,
    OutsideModel,
    Refused,
    Replacement,
    RowLabels,
    Settled,
    Written,
)
from models.exploration.stores import TENANT, WRITES, PortCall, parse
from tenure import Event, OutcomeUnknownError, Router, TenureError, operations
from tenure.copies.names import Kind
from tenure.lease.rules import ORIGIN, LeaseRecord, Position
from tenure.router import replica_of

MARKERS = RACE, START, OBSERVE, ERASE = "race", "start", "observe", "erase"
"""Markers are sent like store calls, so that the search orders them among the real ones.

RACE stands for `/`, and START begins an `&verb`. OBSERVE is answered with the promises made so far.
ERASE notes which objects the coming verb must delete.
"""

ERASERS = "forget", "compact", "prune", "rekey"
"""The verbs that promise that certain objects are gone."""

TICK_S = 1
DAY_S = 86_400


class NotRekeyedError(TenureError):
    """`rekey` has reported a problem, which it does in place of raising."""


class ScriptHost(Protocol):
    """What a script needs from the run that it is part of."""

    now: float
    folder: Path

    def call(self, method: str, *args: object) -> object: ...

    def report(self, fact: tuple) -> None: ...

    def spawn(self, task: Callable[[], None]) -> None: ...

    def pass_time(self, seconds: float) -> None: ...

    def set_date_forward(self, seconds: float) -> None: ...


class ScriptRunner:
    """Takes a script's verbs in turn, as an application or an operator would."""

    def __init__(self, name: str, host: ScriptHost, router: Router, rpo: float) -> None:
        self._name = name
        self._host = host
        self._router = router
        self._rpo = rpo
        self.tenant = None
        self.is_cut_off = False
        self._epoch = 0
        self._segments_sent: dict[int, int] = {}
        self._written_at: dict[str, float] = {}
        self._shown: RowLabels = ()
        self._diagnosis = self._undo = None
        self._on_first_write: Callable[[], None] | None = None
        self._verb = ""
        self._failure: str | None = None
        """The latest error of the snapshots, packs and deletes that run in the background."""
        self._is_granted = False
        """Whether the current verb has acquired the lease itself."""

    def play(self, script: str) -> None:
        for number, word in enumerate(script.split()):
            if word == "/":
                self._host.call(RACE)
            elif word.startswith("&"):
                self._host.spawn(partial(self._step_later, number, word[1:]))
            elif word.endswith("!"):
                self._step_cut_off(number, word[:-1])
            else:
                self._verb, self._is_granted = word.partition(":")[0], False
                self._step(number, word)

    def sending(self, request: PortCall) -> None:
        """Take note of a store call that the router is about to send."""
        if request.method == "put_if_absent":
            copy = parse(request.args[0])
            if copy.kind is Kind.SEGMENT:
                self._segments_sent[copy.position.epoch] = copy.position.sequence
        if request.method == "release":
            self._is_granted = False
        elif request.method in WRITES and request.method != "acquire":
            self._writing(request)

    def _writing(self, request: PortCall) -> None:
        starts_afresh = self._verb in _START_AFRESH and self._is_granted
        if starts_afresh or (self._verb == "rekey" and not self._is_granted):
            self._host.report(OutsideModel())
        if self._is_granted and self._on_first_write:
            self._on_first_write()
            self._on_first_write = None

    def answered(self, request: PortCall, answer: object) -> None:
        """Take note of a store's answer."""
        if request.method == "acquire" and isinstance(answer, LeaseRecord):
            self._epoch, self._is_granted = answer.epoch, True

    def on_event(self, event: Event) -> None:
        if event.kind == "checksum_mismatch":
            self._host.report(ChecksumMismatch())
        elif event.kind == "snapshot_failed":
            self._failure = event.error

    def _step_later(self, number: int, word: str) -> None:
        self._host.call(START, word)
        self._step(number, word)

    def _step_cut_off(self, number: int, word: str) -> None:
        self.is_cut_off = True
        self._step(number, word)
        self._host.pass_time(0)  # so that what it began in the background fails too
        self.is_cut_off = False

    def _step(self, number: int, word: str) -> None:
        verb, _, point = word.partition(":")
        if verb in _NEED_A_TENANT and not self.tenant:
            return
        if verb in ERASERS:
            self._host.call(ERASE, verb)
        arguments = [Position(*map(int, point.split(".")))] if point else []
        try:
            getattr(self, f"_{verb}")(*arguments)
        except TenureError as error:
            self._host.report(Ended(number, verb, type(error)))
        else:
            self._host.report(Ended(number, verb, None))

    # An application's verbs.

    def _open(self) -> None:
        self.tenant = None
        self.tenant = self._router.open_tenant(*TENANT)
        self._shown = ()
        self._acknowledged(self.tenant.run(_rows), strict=False)

    def _read(self) -> None:
        """A read on a reader, which must have all that this owner has shown so far (READ-2)."""
        shown = frozenset([EpochPromise(self.tenant.epoch, self._shown)])
        self._acknowledged(self.tenant.read(_rows), False, shown)

    def _strict_read(self) -> None:
        promised = self._host.call(OBSERVE)
        self._acknowledged(self.tenant.read(_rows, strict=True), True, promised)

    def _strict_select(self) -> None:
        """A strict transaction that only reads."""
        promised = self._host.call(OBSERVE)
        self._acknowledged(self.tenant.run(_rows, strict=True), True, promised)

    def _write(self, strict: bool = False) -> None:
        label, epoch = self._new_label(), self.tenant.epoch
        try:
            with self.tenant.transaction(strict=strict) as db:
                rows = _append(db, label)
                self._written_at[label] = self._host.now
                position = Position(epoch, self._segments_sent.get(epoch, 0) + 1)
                self._host.report(Written(label, position, rows))
        except OutcomeUnknownError:
            raise
        except TenureError:
            self._host.report(Refused(label))
            raise
        self._acknowledged(rows, strict)

    def _strict_write(self) -> None:
        self._write(strict=True)

    def _snapshot(self) -> None:
        self.tenant.snapshot()

    def _prune(self) -> None:
        """Take two snapshots further apart than any `retain`, so that all older copies must go."""
        self._snapshot()
        # Further than an earlier owner's prune went, or its snapshots would still be young.
        self._host.set_date_forward(2 * DAY_S * self.tenant.epoch)
        self._failure = None
        self._snapshot()
        replica_of(self._router).storage.collector.wait(DAY_S)
        self._host.pass_time(0)  # so that the events arrive
        if self._failure:
            raise getattr(tenure, self._failure.partition(":")[0])(self._failure)

    def _release(self) -> None:
        shown = self._shown
        self.tenant.release()
        self._host.report(EpochPromise(self.tenant.epoch, shown))

    def _close(self) -> None:
        shown = self._shown
        self._router.close()
        self._host.report(EpochPromise(self.tenant.epoch, shown))

    def _abandon(self) -> None:
        self.tenant.abandon()

    def _tick(self) -> None:
        """Let the timers fire: a renewal is sent, and any snapshot, pack or retry that is due."""
        self._host.pass_time(TICK_S)

    def _pack(self) -> None:
        """Let a pack that is due begin, in too short a time for a renewal."""
        self._host.pass_time(TICK_S / 4)

    def _acknowledged(self, rows: RowLabels, strict: bool, promised=frozenset()) -> None:
        """Report a read, and promise its rows except own writes younger than `rpo` (COPY-7)."""
        now, rpo, epoch = self._host.now, 0 if strict else self._rpo, self.tenant.epoch
        kept = tuple(row for row in rows if now - self._written_at.get(row, -DAY_S) >= rpo)
        self._shown = max(self._shown, rows, key=len)  # a read may end after a later write
        self._host.report(LedgerRead(epoch, rows, promised))
        self._host.report(EpochPromise(epoch, kept))

    def _new_label(self) -> str:
        label = f"{self._name}{len(self._written_at) + 1}"
        self._written_at[label] = self._host.now
        return label

    # An operator's verbs.

    def _forget(self) -> None:
        with self._replacing(lambda: Replacement(self._epoch, ORIGIN)):
            self._router.forget(*TENANT)
        self._host.report(Forgotten(self._epoch))

    def _import(self, replace: bool = False) -> None:
        label = self._new_label()

        def replacement() -> Replacement:
            position = Position(self._epoch, 0)
            self._host.report(Written(label, position, (label,)))
            # Unless told to replace, it may drop nothing.
            whole = Replacement(self._epoch, position)
            return whole if replace else whole._replace(through=ORIGIN)

        with self._scratch() as path, self._replacing(replacement):
            with closing(sqlite3.connect(path)) as db, db:
                _append(db, label)
            self._router.import_ledger(*TENANT, path, replace=replace)

    def _replace(self) -> None:
        self._import(replace=True)

    def _export(self) -> None:
        promised = self._host.call(OBSERVE)
        with self._scratch() as path:
            self._router.export(*TENANT, path)
            with closing(sqlite3.connect(path)) as db:
                self._host.report(LedgerRead(0, _rows(db), promised))

    def _rollback(self, to: Position) -> None:
        with self._replacing(lambda: Replacement(self._epoch, to)):
            self._undo = operations.rollback(self._router, *TENANT, to).undo

    def _undo_rollback(self) -> None:
        if self._undo:
            self._rollback(self._undo)

    def _diagnose(self) -> None:
        self._diagnosis = operations.diagnose(self._router, *TENANT)

    def _recover(self) -> None:
        """Recover, accepting any loss that `diagnose` reported. Never choose among histories."""
        accept = self._diagnosis
        if not accept or not accept.lost_through or accept.choices:
            operations.recover(self._router, *TENANT)
            return
        saved = accept.saved.position if accept.saved else ORIGIN
        with self._replacing(lambda: Replacement(self._epoch, saved, accept.lost_through)):
            found = operations.recover(self._router, *TENANT, accept=accept)
            if found and not found.lost_through:
                self._host.report(Settled(self._epoch, took_effect=False))

    def _rekey(self) -> None:
        if any(result.problem for result in list(operations.rekey(self._router, *TENANT))):
            raise NotRekeyedError

    def _compact(self) -> None:
        self.tenant.compact()

    @contextmanager
    def _replacing(self, describe: Callable[[], Replacement]) -> Iterator[None]:
        """Report that the block may have replaced the ledger, once it writes under a new grant.

        Then report whether it did, unless its outcome is unknown.
        """
        self._on_first_write = lambda: self._host.report(describe())
        took_effect = None
        try:
            yield
            took_effect = True
        except OutcomeUnknownError:
            raise
        except TenureError:
            took_effect = False
            raise
        finally:
            has_written, self._on_first_write = not self._on_first_write, None
            if has_written and took_effect is not None:
                self._host.report(Settled(self._epoch, took_effect))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self._host.folder) as folder:
            yield Path(folder, "ledger.db")


_START_AFRESH = "import", "replace", "rollback", "undo_rollback", "recover"
_NEED_A_TENANT = {
    *("read", "strict_read", "strict_select", "write", "strict_write"),
    *("snapshot", "prune", "compact", "release", "close", "abandon"),
}


def _rows(db) -> RowLabels:
    if not db.execute("select 1 from sqlite_master").fetchall():
        return ()
    tables = db.execute("select name from sqlite_master order by rowid").fetchall()
    return tuple(_only_row(db, table) for (table,) in tables)


def _only_row(db, table: str) -> str:
    rows = db.execute(f"select label from {table}").fetchall()
    return table if rows == [(table,)] else f"{table} (torn)"


def _append(db, label: str) -> RowLabels:
    """Add a row in a table of its own, so that no later commit writes its page again."""
    db.execute(f"create table {label} (label text)")
    db.execute(f"insert into {label} values (?)", (label,))
    return _rows(db)
