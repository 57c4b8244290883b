"""The drill, shown replicas that misbehave."""

import pytest

from tenure.drill.history import FaultKind
from tests.drill.processes import drilling, seed_that_starts_with

pytestmark = [pytest.mark.realtime, pytest.mark.slow]

NO_CONFIRM = """
    import tenure
    tenure.TenantLease.confirm = lambda self: None
"""

FREEZES_INSIDE_THE_LOCK = """
    import os, signal
    from tenure.drill.cluster import ReplicaProcess
    from tenure.stores.sqlite import SqliteLeaseStore

    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    ReplicaProcess.freeze = lambda self: self._process.send_signal(signal.SIGUSR1)

    def transact(self, names, decide, transact=SqliteLeaseStore.transact):
        def with_the_lock_held(*args):
            if asked:
                asked.clear()
                signal.raise_signal(signal.SIGSTOP)
            return decide(*args)

        return transact(self, names, with_the_lock_held)

    SqliteLeaseStore.transact = transact
"""

FORGETS_TO_UPLOAD = """
    import sys
    from tenure.copies.log import SingleCalls

    if "tenure.drill.replica" in sys.orig_argv:
        SingleCalls.upload = lambda self, pending: [True]
"""

DIES_AT_START = """
    import os, sys

    if "tenure.drill.replica" in sys.orig_argv:
        print("no way to mysql://u:hunter2@db/x", file=sys.stderr, flush=True)
        os._exit(3)
"""

A_THREAD_DIES = """
    from tenure import Router, Runtime

    def start(self, *args, start=Router.__init__, **options):
        start(self, *args, **options)
        if "runtime" in options:  # a replica's
            Runtime().spawn(lambda: {}["hunter2"])

    Router.__init__ = start
"""

LOSES_THE_STORE = """
    import os
    from pathlib import Path
    from tenure import StoreUnavailableError
    from tenure.drill import workload
    from tenure.stores.sqlite import SqliteLeaseStore

    def transact(self, *args, transact=SqliteLeaseStore.transact):
        if Path(os.environ["DOWN"]).exists():
            raise StoreUnavailableError("mysql://db/x is down")
        return transact(self, *args)

    workload.STORE_OUTAGE_S = 6
    SqliteLeaseStore.transact = transact
"""

NEVER_SERVES = """
    import signal, sys
    from tenure.drill import workload

    workload.STORE_OUTAGE_S = 0
    if "tenure.drill.replica" in sys.orig_argv:
        signal.alarm(60)
        signal.pause()
"""

SLOW_TO_START = """
    import os
    from tenure.drill import workload
    from tenure.drill.cluster import ReplicaProcess

    def start(self, number, setup, start=ReplicaProcess.__init__):
        start(self, number, setup)
        if number > int(os.environ["QUICK"]):
            self.freeze()

    workload.STORE_OUTAGE_S = 5
    ReplicaProcess.__init__ = start
"""

READS_WHAT_NEVER_WAS = """
    from tenure import Tenant

    def read(self, work, read=Tenant.read, **options):
        return read(self, work, **options)._replace(last_write=-1)

    Tenant.read = read
"""


def breaches(result):
    return {violation["breach"] for violation in result["violations"]}


@pytest.mark.spec("DRILL-2", "DRILL-7")
def test_a_replica_without_the_confirm_loses_writes_and_the_drill_says_so(tmp_path):
    seed = seed_that_starts_with(FaultKind.FREEZE_WITH_CLOCK, FaultKind.SLOW_CLOCK)
    # A folder of copies has no lock, so the freeze is not cut short by a stall.
    options = "--seconds", 4, "--seed", seed, "--copies", f"file:{tmp_path}/copies", "--json"

    with drilling(tmp_path, *options, patch=NO_CONFIRM) as drill:
        result = drill.result(code=1)

    assert result["lost"] > 0
    assert {"lost", "two writers"} <= breaches(result)
    assert "violated" in drill.remarks()


@pytest.mark.spec("DRILL-3")
def test_a_replica_frozen_inside_the_file_lock_is_resumed_and_counted(tmp_path):
    options = "--seconds", 1, "--seed", seed_that_starts_with(FaultKind.FREEZE), "--json"

    with drilling(tmp_path, *options, patch=FREEZES_INSIDE_THE_LOCK) as drill:
        result = drill.result(code=0)

    assert result["stalls"] >= result["faults"]["freeze"] == 1


@pytest.mark.spec("DRILL-6", "DRILL-7")
def test_damage_that_a_successor_finds_ends_the_drill(tmp_path):
    options = "--seconds", 600, "--seed", seed_that_starts_with(FaultKind.HANDOFF)

    with drilling(tmp_path, *options, patch=FORGETS_TO_UPLOAD) as drill:
        output = drill.finish(code=1)

    assert "VIOLATION, lost" in output
    assert "raised CopyDamagedError" in output


@pytest.mark.spec("DRILL-6")
@pytest.mark.parametrize(
    ("patch", "reason"),
    [(DIES_AT_START, "was violated"), (NEVER_SERVES, "service did not resume")],
    ids=["dead", "hung"],
)
def test_a_drill_in_which_nothing_was_written_does_not_pass(tmp_path, patch, reason):
    with drilling(tmp_path, patch=patch) as drill:
        drill.finish(code=1)

    assert reason in drill.remarks()


@pytest.mark.spec("DRILL-6", "DRILL-8")
@pytest.mark.parametrize(
    ("patch", "alarm"),
    [(A_THREAD_DIES, "raised KeyError in a thread"), (DIES_AT_START, "code 3: no way to")],
    ids=["thread", "process"],
)
def test_a_death_is_an_alarm_that_tells_its_cause_and_no_secret(tmp_path, patch, alarm):
    with drilling(tmp_path, patch=patch) as drill:
        output = drill.finish(code=1)

    assert "VIOLATION, alarm" in output
    assert alarm in output
    assert "hunter2" not in output + drill.remarks()


@pytest.mark.spec("DRILL-6", "DRILL-8", "DRILL-11")
def test_a_store_that_stays_down_is_an_outage_with_a_result(tmp_path):
    down, report = tmp_path / "down", tmp_path / "drill.svg"
    options = "--seed", seed_that_starts_with(FaultKind.CUT_LEASES), "--json", "--report", report

    with drilling(tmp_path, *options, patch=LOSES_THE_STORE, DOWN=str(down)) as drill:
        drill.wait_for_first_fault()
        down.touch()
        result = drill.result(code=1)

    assert (result["violations"], result["acknowledged"] > 0) == ([], True)
    for told in ("is stuck, with replica", "is down", "not looked for in tenants 1, 2, 3, 4"):
        assert told in result["outage"]
    assert "://" not in result["outage"] + drill.remarks()
    assert "tenant 4" in report.read_text()


@pytest.mark.spec("DRILL-6", "DRILL-12")
def test_a_replica_that_is_slow_to_start_is_no_outage_and_holds_the_faults_back(tmp_path):
    seed = seed_that_starts_with(FaultKind.KILL, FaultKind.KILL_OPENER)
    options = "--seconds", 6, "--ttl", 0.5, "--seed", seed, "--json"

    with drilling(tmp_path, *options, patch=SLOW_TO_START, QUICK="3") as drill:
        result = drill.result(code=0)

    assert (result["outage"], result["violations"]) == (None, [])
    assert result["faults"] == {"kill": 1, "kill opener": 1}
    assert "no second replica" in drill.remarks()


@pytest.mark.spec("DRILL-12")
def test_a_drill_that_could_inject_no_fault_does_not_pass(tmp_path):
    with drilling(tmp_path, "--json", patch=SLOW_TO_START, QUICK="1") as drill:
        result = drill.result(code=1)

    assert (result["outage"], result["faults"], result["acknowledged"] > 0) == (None, {}, True)
    assert "only one replica started" in drill.remarks()


@pytest.mark.spec("DRILL-13")
def test_what_a_read_shows_is_checked(tmp_path):
    with drilling(tmp_path, "--seconds", 2, "--json", patch=READS_WHAT_NEVER_WAS) as drill:
        result = drill.result(code=1)

    assert breaches(result) == {"shown and lost"}
