"""Pinned scripts: fixed series of steps that every quick run replays as regression tests.

The final checks follow each of them: the faults stop, and then every remaining replica and a new
one must open the tenant and write.
"""

from collections.abc import Callable

from models.simulation.network import BEFORE_QUERIES
from models.simulation.preemption import BEFORE_CAPTURE
from models.simulation.system import Simulation

PINNED: dict[str, Callable[[Simulation], None]] = {}


def pinned(script: Callable[[Simulation], None]) -> None:
    PINNED[script.__name__] = script


# Each of these goes wrong without one guard of mutation/guards/simulation.py.


@pinned
def upload_after_a_takeover(sim):
    sim.open("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.write("a")


@pinned
def takeover_before_an_upload_lands(sim):
    sim.open("a")
    sim.hold("a", "before put segment")
    sim.write("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.resume("a")


@pinned
def shared_upload_after_a_takeover(sim):
    sim.open("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.write("a", via="run_async")


@pinned
def takeover_before_a_shared_upload_lands(sim):
    sim.open("a")
    sim.hold("a", "before put segment")
    sim.write("a", via="run_async")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.resume("a")


@pinned
def crash_right_after_the_first_write(sim):
    sim.open("a")
    sim.write("a")
    sim.crash("a")
    sim.wait(10)
    sim.open("b")


@pinned
def late_import_beside_a_successor(sim):
    sim.configure("b", retain=0)
    sim.open("a")
    sim.write("a")
    sim.release("a")
    sim.hold("b", "before put base")
    sim.import_ledger("b", replace=True)
    sim.jump_store_clock(10)
    sim.open("c")
    sim.resume("b")
    sim.release("c")
    sim.open("c")


@pinned
def snapshots_by_a_deposed_owner(sim):
    sim.configure("a", retain=0)
    sim.open("a")
    sim.write("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.snapshot("a")
    sim.snapshot("a")
    sim.release("b")
    sim.open("b")


@pinned
def slow_forget_beside_a_new_life(sim):
    sim.open("a")
    sim.hold("a", "after mark_forgotten")
    sim.forget("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.write("b")
    sim.resume("a")
    sim.release("b")
    sim.open("b")


@pinned
def open_after_half_a_forget(sim):
    sim.open("a")
    sim.write("a")
    sim.hold("a", "after mark_forgotten")
    sim.forget("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.resume("a")


@pinned
def read_beside_an_upload(sim):
    sim.open("a")
    sim.hold("a", "before put segment")
    sim.write("a")
    sim.read("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")


@pinned
def strict_read_by_a_deposed_owner(sim):
    sim.open("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.write("b")
    sim.read("a", strict=True)


@pinned
def reported_segment_deleted(sim):
    sim.open("a")
    sim.write("a")
    sim.release("a")
    sim.delete("segment")
    sim.open("b")
    sim.read("b")


@pinned
def opener_deposed_before_its_listing(sim):
    sim.hold("a", "before list")
    sim.open("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.resume("a")


@pinned
def takeover_between_upload_and_confirm(sim):
    sim.open("a")
    sim.hold("a", "after put segment")
    sim.write("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    sim.resume("a")


@pinned
def write_after_rpo_has_passed(sim):
    sim.configure("a", rpo=1)
    sim.open("a")
    sim.hold("a", "before put segment")
    sim.write("a")
    sim.wait(1)
    sim.write("a")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")


@pinned
def handoff_beside_an_upload(sim):
    sim.configure("a", rpo=1)
    sim.open("a")
    sim.hold("a", "before put segment")
    sim.write("a")
    sim.release("a")
    sim.open("b")
    sim.read("b")


@pinned
def newest_snapshot_damaged(sim):
    sim.open("a")
    sim.write("a")
    sim.snapshot("a")
    sim.release("a")
    sim.damage("snapshot")
    sim.open("b")


@pinned
def read_by_an_owner_that_is_cut_off(sim):
    sim.open("a")
    sim.cut("a", "leases")
    sim.wait(10)
    sim.open("b")
    sim.write("b")
    sim.read("a")


# Each of these goes wrong without one guard of mutation/guards/reads.py.


@pinned
def read_before_the_log_hears_of_a_commit(sim):
    sim.open("a")
    sim.stop_at(BEFORE_CAPTURE)
    sim.write("a")
    sim.read("a", via="read")


@pinned
def commit_before_the_first_query_of_a_read(sim):
    sim.open("a")
    sim.hold("a", BEFORE_QUERIES)
    sim.read("a", via="read")
    sim.hold("a", "before put segment")
    sim.write("a")
    sim.resume("a")


# In each of these, `recover` must lose nothing.


@pinned
def base_lost_above_an_import(sim):
    sim.open("a")
    sim.write("a")
    sim.import_ledger("a", replace=True)
    sim.open("b")
    sim.read("b")
    sim.release("b")
    sim.damage("base")


@pinned
def base_lost_above_a_late_import(sim):
    sim.open("a")
    sim.write("a")
    sim.release("a")
    sim.hold("b", "before put snapshot")
    sim.import_ledger("b", replace=True)
    sim.jump_store_clock(10)
    sim.open("c")
    sim.read("c")
    sim.resume("b")
    sim.release("c")
    sim.damage("base")
    sim.recover("c")
    sim.open("c")
    sim.read("c")


@pinned
def recovery_at_a_live_owner(sim):
    sim.open("a")
    sim.write("a")
    sim.write("a")
    sim.damage("segment")
    sim.recover("a")


# Each of these shows how far a limit of spec/limits.md reaches.


@pinned
def snapshots_deleted_before_a_renewal(sim):
    """LIMIT-3: they had replaced the only segment."""
    sim.configure("a", retain=0)
    sim.open("a")
    sim.write("a")
    sim.snapshot("a")
    sim.snapshot("a")
    sim.delete("snapshot")
    sim.delete("snapshot")
    sim.jump_store_clock(10)
    sim.open("b")
    sim.read("b")
    assert list(sim.reference.shown.values()) == [("w1",), ()]


@pinned
def epoch_granted_again_below_a_late_base(sim):
    """LIMIT-5: no deposed owner gets its row back, and still a write is lost."""
    sim.open("a")
    sim.release("a")
    sim.hold("a", "after acquire")
    sim.open("a")
    sim.jump_store_clock(10)
    sim.hold("b", "before put base")
    sim.open("b")
    sim.rewind_lease_store(2, running=True)
    sim.open("c")
    sim.write("c")
    sim.release("c")
    sim.resume("b")
    sim.open("c")
    sim.open("c")
    sim.read("c")
    assert list(sim.reference.shown.values()) == [("w1",), ()]


# The checks must raise no false alarm on these.


@pinned
def a_late_base_is_offered_for_the_one_that_it_continued(sim):
    sim.use_small_chunks()
    sim.open("c")
    sim.hold("b", "anywhere", skip=15)
    sim.import_ledger("b")
    sim.import_ledger("c", replace=True)
    sim.open("b")
    sim.jump_store_clock(10)
    sim.open("a")
    sim.damage("base")


@pinned
def a_closing_replicas_write_waits_for_its_held_upload(sim):
    sim.open("b")
    sim.hold("b", "after put segment")
    sim.write("b")
    sim.jump_store_clock(10)
    sim.read("b")
    sim.check_idle_flush()
    sim.close("b")
    sim.open("b")
    sim.hold("b", "in transaction")
    sim.read("b")
    sim.check_no_call_waits()
