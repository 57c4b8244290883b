"""The calls that tests interrupt, and what must hold of the tenant afterwards (STALL-3)."""

import gc

import tenure

SCHEMA = "create table t (x integer primary key)"
LONG_S = 60


class Guest:
    """Writes numbered rows to one tenant, and notes those that were acknowledged."""

    def __init__(self, open_tenant, numbers, acknowledged):
        self.open = open_tenant
        self._numbers = numbers
        self._acknowledged = acknowledged
        self._connections = []

    def run(self, tenant, **options):
        self._acknowledged.add(tenant.run(self._insert, **options))

    def block(self, tenant):
        with tenant.transaction() as db:
            number = self._insert(db)
        self._acknowledged.add(number)

    def connect(self, tenant, **options):
        self._connections.append(db := tenant.connect(**options))
        number = _count(db) if options.get("read_only") else self._insert(db)
        db.commit()
        if not options.get("read_only"):
            self._acknowledged.add(number)
        db.close()

    def rows(self):
        return self._reopening(lambda t: t.read(lambda db: {x for (x,) in db.execute(_ALL)}))

    def check(self, interrupt, *, hand_off):
        """The tenant serves, at worst after a new open, and has every acknowledged row."""
        where = interrupt.where
        try:
            while self._connections:
                self._connections.pop().close()
            # An interrupt can skip a block's exit, which is then left to its finalizer (STALL-5).
            if where and "TransactionBlock.__exit__" in where:
                interrupt.error.__traceback__ = None
                gc.collect()
            self._reopening(self.run)
            if hand_off:
                self.open().release()
            assert self._acknowledged <= self.rows()
        except Exception as error:
            error.add_note(f"after {interrupt.error!r} at {where}")
            raise

    def _reopening(self, call):
        try:
            return call(self.open())
        except tenure.TenantClosedError:
            return call(self.open())

    def _insert(self, db):
        db.execute("insert into t values (?)", (number := next(self._numbers),))
        return number


_ALL = "select x from t"


def _count(db):
    return db.execute("select count(*) from t").fetchone()


CALLS = {
    "run": Guest.run,
    "run with a timeout": lambda guest, tenant: guest.run(tenant, timeout=LONG_S),
    "strict run": lambda guest, tenant: guest.run(tenant, strict=True),
    "block": Guest.block,
    "read": lambda _, tenant: tenant.read(_count),
    "strict read with a timeout": lambda _, t: t.read(_count, strict=True, timeout=LONG_S),
    "connection": Guest.connect,
    "autocommit": lambda guest, tenant: guest.connect(tenant, autocommit=True),
    "read-only connection": lambda guest, tenant: guest.connect(tenant, read_only=True),
    "snapshot": lambda _, tenant: tenant.snapshot(),
}
