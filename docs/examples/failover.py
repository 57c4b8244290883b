"""Kill a tenant's owner in the middle of writing, take over, and count what was lost.

    python docs/examples/failover.py

Two real processes share one temporary folder. No server is needed.
"""

import itertools
import subprocess
import sys
import tempfile
import time

import tenure

# Real ids come from a secret key and the claims of a login.
SHOP = tenure.tenant_id(b"an example key, 32 bytes or more", "https://login.example.com", "shop-17")
TTL = 2.0
BOOKINGS = 500


def serve(folder):
    """The first replica: book one seat after another, and print each once it is acknowledged."""
    with tenure.Router(folder, ttl=TTL) as router:
        tenant = router.open_tenant("acme", SHOP)
        with tenant.transaction() as db:
            db.execute("create table booking (seat integer primary key)")
        for seat in itertools.count(1):
            with tenant.transaction() as db:
                db.execute("insert into booking values (?)", (seat,))
            print(seat, flush=True)


def fail_over(folder):
    """The second replica. Returns the acknowledged bookings that it does not find."""
    with tenure.Router(folder, ttl=TTL) as router:
        acknowledged, killed_at = let_the_owner_write_and_die(folder, router)

        tenant = router.open_tenant("acme", SHOP, wait=10 * TTL)
        print(
            f"3. Replica B took over in epoch {tenant.epoch}, {time.monotonic() - killed_at:.2f} s"
            f" after the kill (a lease lasts {TTL:g} s)."
        )
        with tenant.transaction() as db:
            found = {seat for (seat,) in db.execute("select seat from booking")}

    lost = acknowledged - found
    print(f"4. Acknowledged: {len(acknowledged)}. Found: {len(found)}. Lost: {len(lost)}.")
    if found - acknowledged:
        print("   The extra booking was under way at the kill: it survives whole or not at all.")
    return lost


def let_the_owner_write_and_die(folder, router):
    with subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE) as owner:
        try:
            acknowledged = {int(owner.stdout.readline())}
            started_at = time.monotonic()
            acknowledged.update(map(int, itertools.islice(owner.stdout, BOOKINGS)))
            each_ms = (time.monotonic() - started_at) / BOOKINGS * 1000
            print(f"1. Replica A (process {owner.pid}) books seats, one every {each_ms:.2f} ms.")
            try:
                router.open_tenant("acme", SHOP)
                sys.exit("Two replicas held the tenant at once.")
            except tenure.LeaseHeldError as held:
                print(f"   Replica B is refused, as A holds epoch {held.record.epoch}.")
        finally:
            owner.kill()
        killed_at = time.monotonic()
        acknowledged.update(map(int, owner.stdout))
    print(f"2. Replica A was killed with SIGKILL, after {len(acknowledged)} acknowledged bookings.")
    return acknowledged, killed_at


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory(prefix="tenure-failover-") as folder:
            sys.exit(1 if fail_over(folder) else 0)
