"""Starting a `TenantRef`'s transaction wherever the tenant is (REMOTE-1).

A transaction goes to the local handle, or else to the owner that took the last one, or else to what
search.py finds. This is the only loop that tries again, and it ends once the transaction has
started. The work runs after that, so it runs at most once (REMOTE-2).

A plain read at a known owner is the exception, to save a round trip: it is started together with
its first statement. If the owner does not start it, the loop goes on inside that statement, which
has had no effect. The work itself is still not run again.
"""

import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

from tenure.calls import is_interrupt
from tenure.errors import FencedError, TenureError
from tenure.lease.rules import LeaseRecord
from tenure.ledger.connection import Connection, PortableConnection
from tenure.ledger.rows import Rows
from tenure.ledger.session import BlockSession
from tenure.ledger.session_state import SessionState
from tenure.ledger.transaction import ENDED, BaseTransaction
from tenure.link.link import Link
from tenure.link.network import LinkLostError
from tenure.remote.caller import RemoteCommit
from tenure.remote.peers import Peers
from tenure.remote.search import OwnerSearch
from tenure.remote.sessions import NotStartedError, RefCall, RefSession, RefState
from tenure.replica.commit import BlockSteps, Commit
from tenure.replica.handle import Handle
from tenure.replica.read import Read
from tenure.replica.transaction_lock import LockOwner, own_wait_error
from tenure.runtime import Signal
from tenure.tenant import handle_of


class RoutedCommit(BlockSteps):
    """One transaction of a `TenantRef`. Once started, it is a `Commit` or a `RemoteCommit`.

    `session` is given for a long-lived connection's.
    """

    def __init__(
        self,
        peers: Peers,
        call: RefCall,
        is_patient: bool,
        session: RefSession | None = None,
    ) -> None:
        self._peers = peers
        self._replica = peers.replica
        self._call = call
        self._is_patient = is_patient
        self._session = session
        self._wake: Signal | None = None
        """Ends the current wait to start."""
        self._search: OwnerSearch | None = None
        self._commit: Commit | RemoteCommit | None = None
        self._transaction: BaseTransaction | None = None
        self._block: BlockSession | None = None
        self._lock_owner: LockOwner | None = None
        self._refusal: TenureError | None = None
        self.may_be_lazy = call.is_read and not call.strict
        """Whether a block may leave its start to its first statement."""

    def admit(self) -> None:
        self._replica.check_open()
        self._peers.dropped.discard()
        owner = None if self._call.is_read else self._peers.lock_owners.get(self._call.key)
        if owner and owner.is_blocked_by_caller():
            raise own_wait_error()

    def begin_block(self) -> Connection:
        state = RefState()
        transaction = self._begin(state, self.may_be_lazy)
        self._block = _RoutedBlock(state, self._replica.check_open, transaction, self._start_over)
        return PortableConnection(self._block)

    def begin(self, state: SessionState) -> BaseTransaction:
        assert isinstance(state, RefState)  # noqa: S101 (for the type checker)
        return self._begin(state, False)

    def _begin(self, state: RefState, may_be_lazy: bool) -> BaseTransaction:
        key, routes = self._call.key, self._peers.routes
        self._state = state
        tenant = self._replica.find(key)
        place = handle_of(tenant) if tenant else routes.get(key)
        may_be_lazy = may_be_lazy and place is not None  # only where the last call went
        while True:
            if place is None:
                place = self._searching().next_place()
            try:
                if self._refusal:
                    raise self._refusal
                if isinstance(place, Handle):
                    self._transaction = self._begin_here(place, state)
                    return self._transaction
                if place is not None:
                    self._transaction = self._begin_at(place, state, may_be_lazy)
                    return self._transaction
            except (FencedError, LinkLostError) as error:
                if self._refusal or is_interrupt(error):
                    raise
                if isinstance(error, LinkLostError) and isinstance(place, LeaseRecord):
                    self._note_failure(error, unreached=place)
                else:
                    self._note_failure(error)
            self._searching().pause(self._new_wake())
            place, may_be_lazy = None, False

    def _begin_here(self, handle: Handle, state: RefState) -> BaseTransaction:
        call = self._call
        state.move_to(handle)
        self._commit = commit = (Read if call.is_read else Commit)(
            handle, call.strict, call.timeout
        )
        commit.deadline = call.deadline
        self._pass_refusal_on()
        commit.admit()
        if self._session:
            handle.add_user(self._session)  # so that the process's exit can end its transaction
        return commit.begin(state, None, self._new_wake())

    def _begin_at(self, lease: LeaseRecord, state: RefState, is_lazy: bool) -> BaseTransaction:
        peers, call, services = self._peers, self._call, self._replica.services
        state.move_to(lease.owner)
        link = state.home if isinstance(state.home, Link) else peers.dialer.take_idle(lease)
        link = link or peers.dialer.connect(lease, self._searching().time_to_connect(lease))

        def on_start(open_tenants: int, size: int | None) -> None:
            peers.routes.remember(call.key, lease)
            peers.balancer.note(call.key, lease, open_tenants, size)

        self._commit = commit = RemoteCommit(
            call, state, link, services, peers.dialer.put_back, on_start
        )
        self._pass_refusal_on()
        if not is_lazy:
            commit.start()
        self.take_ownership()
        return commit.open_transaction()

    def _start_over(self, error: NotStartedError) -> BaseTransaction:
        """For a read whose first statement has found that its owner did not start it."""
        if self._refusal:
            raise self._refusal
        self._note_failure(error)
        try:
            return self._begin(self._state, False)
        except TenureError as failure:
            self._refusal = failure  # so that the read fails even if its work hides this
            raise

    def _note_failure(self, error: Exception, unreached: LeaseRecord | None = None) -> None:
        self._let_go()
        self._peers.routes.pop(self._call.key, None)
        self._searching().note_failure(str(error), unreached)

    def _new_wake(self) -> Signal:
        self._wake = wake = self._replica.runtime.signal()
        if self._refusal:
            wake.set()
        return wake

    def _searching(self) -> OwnerSearch:
        if self._search is None:
            self._search = OwnerSearch(self._replica, self._call, self._is_patient)
        return self._search

    def take_ownership(self) -> None:
        """Note that the caller runs the work, so that its wait for itself is refused (ROUTE-3)."""
        if isinstance(self._commit, Commit):
            self._commit.take_ownership()
        elif not self._call.is_read:
            self._give_up_ownership()
            self._peers.lock_owners[self._call.key] = self._lock_owner = LockOwner()

    def _give_up_ownership(self) -> None:
        """The owner may have given the lock to another caller here already."""
        if owner := self._lock_owner:
            owner.holds_lock = False
            if self._peers.lock_owners.get(self._call.key) is owner:
                self._peers.lock_owners.pop(self._call.key, None)
            self._lock_owner = None

    def commit_locally(self) -> None:
        if self._refusal or self._commit is None:
            raise self._refusal or sqlite3.ProgrammingError(ENDED)
        self._commit.commit_locally()

    def end(self, error: BaseException | None, *, acknowledge: bool) -> None:
        self._detach()
        if self._commit:
            self._commit.end(error, acknowledge=acknowledge)
        if self._transaction and self._transaction.wrote:
            self._state.commits += 1
        self._leave()

    def discard(self) -> None:
        self._detach()
        self._let_go()

    def _detach(self) -> None:
        if block := self._block:
            block.detach()
            self._block = None

    def _let_go(self) -> None:
        if commit := self._commit:
            commit.discard()
        self._leave()

    def _leave(self) -> None:
        self._give_up_ownership()
        if self._session and isinstance(self._commit, Commit):
            self._commit.handle.remove_user(self._session)
        self._commit = self._transaction = None

    def refuse(self, reason: TenureError) -> None:
        """From any thread: stop the search or the work, and refuse the commit."""
        self._refusal = self._refusal or reason
        self._pass_refusal_on()
        if self._wake:
            self._wake.set()

    def _pass_refusal_on(self) -> None:
        if (commit := self._commit) and self._refusal:
            commit.refuse(self._refusal)

    def abort(self, reason: TenureError) -> None:
        self.refuse(reason)
        if isinstance(commit := self._commit, Commit):
            commit.abort(reason)


class _RoutedBlock(BlockSession):
    """A block whose first statement may find that the transaction must be started elsewhere."""

    def __init__(
        self,
        state: RefState,
        check: Callable[[], None],
        transaction: BaseTransaction,
        start_over: Callable[[NotStartedError], BaseTransaction],
    ) -> None:
        super().__init__(state, check, transaction)
        self._start_over = start_over

    def execute(self, sql: str, parameters: Any) -> Rows:
        try:
            return super().execute(sql, parameters)
        except NotStartedError as error:
            self.transaction = self._start_over(error)
        return super().execute(sql, parameters)

    def execute_many(self, sql: str, parameters: Iterable[Any]) -> Rows:
        try:
            return super().execute_many(sql, parameters)
        except NotStartedError as error:
            self.transaction = self._start_over(error)
        return super().execute_many(sql, parameters)
