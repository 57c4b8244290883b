"""The booking service under a real server, and clerks who keep it busy."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

import tenure

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs" / "examples" / "booking"
SECRET = "ab" * 32
WORKERS = 2
THEATRES = "globe", "rose", "swan"
CLERKS = "ann", "bob"
PATIENCE_S = 90

COMMANDS = {
    "uvicorn": "--host 127.0.0.1 --port 0 --no-access-log"
    f" --timeout-keep-alive {PATIENCE_S} --timeout-worker-healthcheck {PATIENCE_S}",
    "gunicorn": "--bind 127.0.0.1:0 --preload --worker-class uvicorn_worker.UvicornWorker"
    f" --keep-alive {PATIENCE_S} --timeout {PATIENCE_S}",
}

logins = runpy.run_path(str(EXAMPLE / "logins.py"))
book = runpy.run_path(str(EXAMPLE / "client.py"))["book"]


def ids_of(theatre):
    key = logins["derive_key"]("tenant ids")
    return "box-office", tenure.tenant_id(key, logins["ISSUER"], theatre)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class Deployment:
    """The booking service under uvicorn or gunicorn, with several worker processes."""

    def __init__(self, server, folder, ttl):
        self.ttl = ttl
        self.store = folder / "data"
        self.workers = WORKERS
        self._log = folder / "log"
        command = [sys.executable, "-m", server, "tests.web.served:app", f"--workers={WORKERS}"]
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(EXAMPLE)])
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "BOOKING_SECRET": SECRET,
            "BOOKING_TTL": str(ttl),
            "TENURE_STORE": str(self.store),
            # gunicorn keeps a control socket in one of these.
            "HOME": str(folder),
            "XDG_RUNTIME_DIR": str(folder),
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command + COMMANDS[server].split(),
                cwd=folder,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return re.search(r"http://127\.0\.0\.1:\d+", self.log)[0]

    def wait_for_workers(self):
        """Until as many run as should, each past its start-up. Returns their process ids."""

        def ready():
            assert self.process.poll() is None, self.log
            started = re.findall(r"Started server process \[(\d+)\]", log := self.log)
            running = set(filter(_exists, map(int, started)))
            is_ready = log.count("Application startup complete") == len(started)
            return is_ready and len(running) == self.workers and running

        return wait_for(ready)

    def add_worker(self):
        """Only gunicorn can."""
        self.workers += 1
        self.process.send_signal(signal.SIGTTIN)
        self.wait_for_workers()

    def owners(self):
        """Each tenant's (epoch, owner)."""
        with tenure.Router(self.store) as router:
            return [(each.record.epoch, each.record.owner) for each in router.tenants()]

    def client(self, theatre, clerk="ann", **options):
        token = logins["issue"](logins["Login"](theatre, clerk))
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=PATIENCE_S,
            trust_env=False,
            verify=False,  # there is no TLS, and loading certificates is slow
            **options,
        )

    def owner_of(self, theatre):
        with self.client(theatre) as client:
            return client.get("/worker").raise_for_status().json()["pid"]

    @contextmanager
    def client_away_from(self, owner, theatre):
        """One whose connection ends at another worker than `owner`."""

        def elsewhere():
            client = self.client(theatre)
            if int(client.get("/worker").headers["x-front"]) != owner:
                return client
            return client.close()

        client = wait_for(elsewhere)
        try:
            yield client
        finally:
            client.close()

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class Load:
    """Each clerk books one seat after another, half of them over kept-alive connections."""

    def __init__(self, deployment, tries, theatres=THEATRES, pause_s=0.005):
        self._theatres = theatres
        self._pause_s = pause_s
        self._deployment = deployment
        self._tries = tries
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(len(theatres) * len(CLERKS))
        self.tickets = {(theatre, clerk): [] for theatre in theatres for clerk in CLERKS}
        self.statuses = []

    def __enter__(self):
        self._clerks = [self._pool.submit(self._work, *login) for login in self.tickets]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for clerk in self._clerks:
            clerk.result()

    def _work(self, theatre, clerk):
        limits = httpx.Limits(max_keepalive_connections=CLERKS.index(clerk))
        hooks = {"response": [lambda response: self.statuses.append(response.status_code)]}
        with self._deployment.client(theatre, clerk, limits=limits, event_hooks=hooks) as client:
            while not self._stop.wait(self._pause_s):
                self.tickets[theatre, clerk].append(book(client, "hamlet", self._tries))

    def wait_for_progress(self):
        goals = [(tickets, len(tickets) + 5) for tickets in self.tickets.values()]
        wait_for(
            lambda: (
                all(len(tickets) >= goal for tickets, goal in goals)
                or any(clerk.done() for clerk in self._clerks)
            )
        )

    def check_against_the_ledgers(self):
        """A lost booking is a ticket without a row, and a doubled one a row without a ticket."""
        for theatre in self._theatres:
            tickets = [ticket for clerk in CLERKS for ticket in self.tickets[theatre, clerk]]
            with self._deployment.client(theatre) as client:
                rows = client.get("/shows/hamlet/bookings").raise_for_status().json()
            assert rows == sorted(tickets, key=lambda ticket: ticket["seat"])


def scale_out(deployment, tenants=40):
    """Go from two workers to four under load, and check that the tenants even out and then stay.

    Returns the seconds until every worker is within a third of even, the counts at the end, and
    the number of requests.
    """

    def counts():
        return sorted(Counter(owner for _, owner in deployment.owners() if owner).values())

    def is_even():
        time.sleep(0.2)
        found, even = counts(), tenants / 4
        return len(found) == 4 and all(abs(count - even) <= even / 3 for count in found)

    def stays():
        before = deployment.owners()
        time.sleep(1.5 * deployment.ttl)  # longer than a tenant that has just moved is left alone
        return deployment.owners() == before

    theatres = [f"theatre-{number}" for number in range(tenants)]
    with Load(deployment, 1, theatres, pause_s=0.5) as load:
        load.wait_for_progress()
        assert len(counts()) <= 2
        began = time.monotonic()
        deployment.add_worker()
        deployment.add_worker()
        wait_for(is_even)
        seconds = time.monotonic() - began
        wait_for(stays)
        assert is_even()
    assert set(load.statuses) == {201}
    load.check_against_the_ledgers()
    return seconds, counts(), len(load.statuses)
