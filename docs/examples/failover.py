"""Kill a tenant's owner in the middle of writing, freeze the next, and count what was lost.

    python docs/examples/failover.py

Real processes share one temporary folder, at the default settings. No server is needed.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import tenure

# Real ids come from a secret key and the claims of a login.
SHOP = tenure.tenant_id(b"an example key, 32 bytes or more", "https://login.example.com", "shop-17")
TTL = 10
BOOKINGS = 500


def book(db):
    return db.execute(
        "insert into booking (ticket) values (hex(randomblob(8))) returning ticket"
    ).fetchone()[0]


def serve(folder, count):
    """An owner: it takes the tenant, and prints each booking once that is acknowledged."""
    is_done = False

    def freeze_when_done(event):
        if is_done and event.kind == "renewed":  # the worst moment: its lease has a whole term left
            os.kill(os.getpid(), signal.SIGSTOP)

    with tenure.Router(folder, ttl=TTL, listen="127.0.0.1", on_event=freeze_when_done) as router:
        tenant = router.open_tenant("acme", SHOP, request_handoff=True)
        tenant.run(lambda db: db.execute("create table if not exists booking (ticket)"))
        for _ in range(count):
            print(tenant.run(book), flush=True)
        is_done = True
        sys.stdin.read()


@contextmanager
def owner_process(folder, count, acknowledged):
    command = [sys.executable, __file__, folder, str(count)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        try:
            acknowledged.update(map(str.strip, itertools.islice(owner.stdout, BOOKINGS)))
            yield owner
        finally:
            owner.kill()
        acknowledged.update(map(str.strip, owner.stdout))


def fail_over(folder):
    """Returns the acknowledged bookings that are not in the ledger at the end."""
    acknowledged = set()

    def seconds_to_book():
        started_at = time.monotonic()
        acknowledged.add(shop.run(book))
        return time.monotonic() - started_at

    with tenure.Router(folder, ttl=TTL) as router:
        shop = router.tenant("acme", SHOP)

        with owner_process(folder, 10**9, acknowledged) as owner:
            print(f"1. Process {owner.pid} owns the shop, and books one seat after another.")
            print(f"   This process books one through it, in {seconds_to_book():.2f} s.")
            owner.kill()
            killed_at = time.monotonic()
            owner.wait()
            seconds_to_book()
            seconds = time.monotonic() - killed_at
            print(f"2. It was killed. The next booking came {seconds:.2f} s later.")

        with owner_process(folder, BOOKINGS, acknowledged) as owner:
            os.waitpid(owner.pid, os.WUNTRACED)
            print(f"3. Process {owner.pid} took the shop over, and is now frozen.")
            print(
                f"   It might wake, so its lease must run out, which takes {TTL:g} s.", flush=True
            )
            print(f"   The next booking came {seconds_to_book():.2f} s later.")

        found = shop.read(lambda db: {ticket for (ticket,) in db.execute("select * from booking")})

    lost = acknowledged - found
    print(f"4. Acknowledged: {len(acknowledged)}. Found: {len(found)}. Lost: {len(lost)}.")
    if found - acknowledged:
        print("   The extra booking was under way at the kill: it survives whole or not at all.")
    return lost


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(sys.argv[1], int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory(prefix="tenure-failover-") as folder:
            sys.exit(1 if fail_over(folder) else 0)
