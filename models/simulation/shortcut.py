"""The shipped `flush_together`, put before each flush, since the simulation has no event loop."""

from types import SimpleNamespace

from tenure import TenureError
from tenure.copies.log import Log
from tenure.copies.together import flush_together

_flush_alone = Log.flush


def after_the_shortcut(log: Log, through: int, earlier: TenureError | None) -> None:
    """A batch is sent as a call for each item, so that it is parked and judged like any other."""
    read, put = log._lease._store.read, log._archive.shelf._store.put_if_absent
    leases = SimpleNamespace(read_all=lambda names: [read(name) for name in names])
    copies = SimpleNamespace(put_all=lambda objects: [put(*each) for each in objects])
    if log.flushed < through:
        flush_together(leases, copies, [log])
    _flush_alone(log, through, earlier)
