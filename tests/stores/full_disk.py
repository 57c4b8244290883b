"""Fills the small file system at `<folder>/disk`, and forgets a tenant. test_space.py runs it."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import tenure
from tenure.router import replica_of
from tenure.testing import ManualRuntime

KEY = bytes(32)
LARGE, SMALL = (("acme", tenure.tenant_id(KEY, "login", name)) for name in ("large", "small"))


def write(router, ids, size_bytes):
    def insert(db):
        db.execute("create table if not exists item (data)")
        db.execute("insert into item values (randomblob(?))", (size_bytes,))

    router.open_tenant(*ids).run(insert)


def take_all_space(disk):
    with suppress(OSError), open(disk / "other", "ab", buffering=0) as other:
        while True:
            other.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


def main(folder, filler, which_router):
    disk, clock = folder / "disk", ManualRuntime()

    def new_router():
        return tenure.Router(disk / "store", key=KEY, workdir=folder / "work", runtime=clock)

    router = new_router()
    write(router, SMALL, 10)
    router.open_tenant(*SMALL).release()
    with suppress(tenure.TenureError):
        for _ in range(100 if filler == "the tenant" else 3):
            write(router, LARGE, 3_000_000)
    # LIMIT-53: not while background work has borrowed a reserve, whose space the file would take.
    storage = replica_of(router).storage
    storage.copies._file._exclusively(
        lambda: storage.leases._file._exclusively(lambda: take_all_space(disk))
    )
    if which_router == "new":
        with suppress(tenure.TenureError):
            router.close()
        clock.advance(60)  # an owner that cannot flush leaves its lease to run out
        take_all_space(disk)
        router = new_router()

    with router:
        assert router.forget(*LARGE)

        assert shutil.disk_usage(disk).free > 9_000_000
        write(router, SMALL, 1_000_000)
        count = router.open_tenant(*SMALL).run(lambda db: [*db.execute("select 1 from item")])
        assert len(count) == 2


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
