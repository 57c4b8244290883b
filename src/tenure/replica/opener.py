"""The work that needs a fresh grant of a tenant's lease: open, import and forget."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack

from tenure.calls import call_store_retrying
from tenure.copies.vault import Grant, Vault, require_existing
from tenure.errors import LeaseHeldError, TenantExistsError, TenureError
from tenure.ids import TenantKey
from tenure.lease.holder import TenantLease, hand_back
from tenure.lease.rules import LeaseRecord, exists
from tenure.lease.store import LeaseStore
from tenure.lease.terms import Terms
from tenure.ledger.file import Ledger
from tenure.ledger.wal import TamperedError
from tenure.pages import Image, Progress
from tenure.replica.commit import Block
from tenure.replica.handle import Handle
from tenure.replica.migrations import migrate
from tenure.replica.services import Services
from tenure.replica.workdir import Workdir, no_room, remove

_BUILDING = "building"
_LEDGER = "ledger.db"
_LIVE = "live"


class Opener:
    """Its caller makes sure that this replica has no other holder of the same tenant's lease."""

    def __init__(
        self, services: Services, leases: LeaseStore, terms: Terms, vault: Vault, workdir: Workdir
    ) -> None:
        self._services = services
        self._leases = leases
        self.terms = terms
        self._vault = vault
        self._workdir = workdir

    def open(
        self,
        key: TenantKey,
        create: bool,
        make_room: Callable[[], None],
        on_end: Callable[[Handle], None],
    ) -> Handle:
        if not create:
            require_existing(key, self._row(key))
        grant = self._acquire(key)
        try:
            if not create:
                require_existing(key, grant.record)
            make_room()
            return self._restore(grant, on_end)
        except BaseException as error:
            self._give_back(grant, error)
            raise

    def _restore(self, grant: Grant, on_end: Callable[[Handle], None]) -> Handle:
        settings = self._services.settings
        mounted: list[Ledger] = []
        with ExitStack() as undo:

            def mount() -> Callable[[], Image]:
                path = building.rename(folder / _LIVE) / _LEDGER
                limits = settings.max_ledger_bytes, settings.foreign_keys
                ledger = Ledger(path, self._services.runtime, *limits)
                undo.callback(ledger.close)
                mounted.append(ledger)
                return ledger.pin

            try:
                folder = self._workdir.new_folder(grant.key)
                undo.callback(remove, folder)
                building = folder / _BUILDING
                building.mkdir()
                opened = self._vault.open(grant, building / _LEDGER, mount)
            except (OSError, sqlite3.Error, TamperedError) as error:
                raise no_room(error) from error
            [ledger] = mounted
            ledger.unpin()
            handle = Handle(self._services, grant, opened, ledger, folder, on_end)
            self._services.events.emit(
                "restored", grant.key, grant.lease.epoch, None, opened.skipped
            )
            if settings.migrations:
                with Block(handle, strict=False) as db:
                    migrate(settings.migrations, settings.foreign_keys, db, grant.key.name)
            undo.pop_all()
        return handle

    def require_absent(self, key: TenantKey) -> None:
        _require_absent(key, self._row(key))

    def replace(self, key: TenantKey, image: Image, overwrite: bool, progress: Progress) -> None:
        grant = self._acquire(key)
        try:
            if not overwrite:
                _require_absent(key, grant.record)
            self._vault.replace(grant, image, progress)
        except BaseException as error:
            self._give_back(grant, error)
            raise
        self._give_back(grant, None)

    def forget(self, key: TenantKey) -> bool:
        # A mistyped id must not leave a row, which could never be deleted.
        if not self._row(key).epoch and self._vault.is_empty(key):
            return False
        grant = self._acquire(key)
        try:
            self._vault.forget(grant)
            self._workdir.sweep()
        except BaseException as error:
            self._give_back(grant, error)
            raise
        self._services.events.emit("forgotten", key, grant.lease.epoch)
        self._give_back(grant, None)
        return exists(grant.record)

    def _acquire(self, key: TenantKey) -> Grant:
        owner, address, ttl, margin = self.terms
        lease = TenantLease(
            self._leases,
            key.organization,
            key.tenant_id,
            ttl=ttl,
            margin=margin,
            owner=owner,
            address=address,
            runtime=self._services.runtime,
        )
        try:
            record = lease.acquire()
        except LeaseHeldError as held:
            if held.record.owner != owner:
                raise
            # HOLD-3: a grant that landed late, or one that this replica has abandoned.
            hand_back(self._leases, key.name, owner, held.record)
            record = lease.acquire()
        self._services.renewer.watch(lease, _ignore)
        self._services.events.emit("acquired", key, lease.epoch)
        return Grant(key, lease, record)

    def _give_back(self, grant: Grant, cause: BaseException | None) -> None:
        """ROUTE-2. If the store does not answer, the lease runs out by itself."""
        self._services.renewer.unwatch(grant.lease)
        emit = self._services.events.emit
        try:
            grant.lease.release()
        except TenureError as error:
            emit("release_failed", grant.key, grant.lease.epoch, error)
        else:
            told = cause if isinstance(cause, TenureError) else None
            emit("released", grant.key, grant.lease.epoch, told)

    def _row(self, key: TenantKey) -> LeaseRecord:
        return call_store_retrying(self._leases.read, key.name)


def _require_absent(key: TenantKey, row: LeaseRecord) -> None:
    if exists(row):
        raise TenantExistsError(
            f"{key.name} already has a ledger; to replace it, pass replace=True or --replace"
        )


def _ignore(failure: TenureError | None) -> None:
    """Work under a grant finds out for itself if the lease is lost."""
