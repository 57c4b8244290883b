"""A drill that is ended early, while one of its children is stopped."""

import os
import signal
from contextlib import contextmanager

import pytest

from tenure import Router
from tenure.drill.history import FaultKind
from tests.drill.processes import PATIENCE_S, drilling, living, seed_that_starts_with
from tests.servers.support import eventually

pytestmark = [pytest.mark.realtime, pytest.mark.slow]

NEVER_THAWS = """
    import signal
    from tenure.drill.cluster import ReplicaProcess

    ReplicaProcess.thaw = lambda self: None
    # A shell starts its background jobs deaf to Ctrl-C, and a test run may be one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@contextmanager
def frozen_drill(folder):
    seed = seed_that_starts_with(FaultKind.FREEZE)
    options = "--seconds", 600, "--seed", seed, "--store", folder / "store"
    children = {}

    def one_is_stopped():
        children.update(drill.children())
        return any(state == "T" for state, _ in children.values())

    with drilling(folder, *options, patch=NEVER_THAWS) as drill:
        eventually(one_is_stopped, PATIENCE_S)
        yield drill, children.keys()


@pytest.mark.spec("DRILL-8", "DRILL-9")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_child_no_tenant_and_no_file(tmp_path, number):
    with frozen_drill(tmp_path) as (drill, children):
        os.killpg(drill.process.pid, number)  # as a terminal does
        drill.finish(code=1)

    assert "interrupted" in drill.remarks()
    assert not children & living().keys()
    assert list((tmp_path / "tmp").iterdir()) == []
    with Router(tmp_path / "store") as router:
        assert list(router.tenants()) == []


@pytest.mark.spec("DRILL-9")
def test_the_children_of_a_killed_drill_end_too(tmp_path):
    with frozen_drill(tmp_path) as (drill, children):
        drill.process.kill()

        eventually(lambda: not children & living().keys())
