"""`pytest tests/ledger --remote=...` runs the guarded connection's own tests over a link.

With `virtual`, the owner is the test's `replica`, so tests can still reach into it. With `process`,
it is a real process behind TLS, and tests that need to reach into it are skipped.
"""

import inspect
import itertools
import re
import subprocess
import sys

import pytest

import tenure
from models.defaults import ACME, ALICE

_DEFINES_CODE = re.compile(
    r"create_(function|aggregate|window_function|collation)|inside_a_statement\("
)
"""REMOTE-8: a TenantRef refuses these."""
_NEEDS = {
    "virtual": re.compile("ThreadPoolExecutor"),
    "process": re.compile(r"\b(fleet|replica|monkeypatch|descriptors)\b|/proc/self"),
}
"""The tests that cannot run one way, as they need real threads, or the owner in this process."""
_CALLS = "transaction", "run", "read", "run_async", "read_async", "connect"
_OWNER = """
import sys, tenure
with tenure.Router(sys.argv[1], listen="127.0.0.1") as router:
    for line in sys.stdin:
        print(router.open_tenant(*line.split()).epoch, flush=True)
"""
_numbers = itertools.count()

DIFFERENCES = {
    # A TenantRef opens the tenant again, where these expect a handle that has ended.
    "REMOTE-1": (
        "test_tampering",
        "test_a_ctrl_c_just_after_sqlite_commits_ends_the_handle_and_reaches_the_caller",
        "test_a_read_that_was_fenced_or_stopped_returns_nothing",
        "test_a_read_is_refused_if_a_commit_stays_in_doubt",
        "test_a_commit_that_is_not_captured_is_never_read_or_stored",
        "test_a_commit_that_the_log_may_have_taken_counts_as_written",
        "test_a_fence_just_after_the_acknowledgement_does_not_refuse_it",
    ),
    # Between its transactions, a TenantRef's connection is tied to no lease.
    "REMOTE-8": (
        "test_a_connection_made_before_the_fence_is_refused",
        "test_rows_in_memory_are_refused_too",
        "test_rollback_and_close_are_never_fenced",
        "test_a_commit_with_nothing_open_or_still_open_may_be_retried",
        "test_a_transaction_begun_before_the_fence_is_refused[function]",
        "test_a_transaction_begun_before_the_fence_is_refused[collation]",
    ),
    # Rows and parameters travel ahead.
    "LIMIT-54": (
        "test_executemany_stops_at_the_fence",
        "test_in_a_block[a_half_read_cursor]",
        "test_on_a_connection[a_half_read_cursor]",
        "test_only_a_reads_long_loop_is_read_ahead",
    ),
    # These raise inside the owner, and expect that very exception at the caller.
    "LINK-4": (
        "test_a_refusal_leaves_no_interrupt_for_the_next_read",
        "test_what_is_raised_inside_the_authorizer_reaches_the_caller",
        "test_a_query_that_an_interrupt_cut_short_fails_alone",
        "test_a_write_that_an_interrupt_cut_short_never_commits",
        "test_a_connection_tells_the_protocol_what_failed_after_the_commit",
        "test_a_connection_that_cannot_be_put_in_order_serves_nobody",
    ),
}
"""The tests that show a stated difference, by the id in spec/remote.md that states it."""


class TenantOverLink:
    """Makes its calls through a `TenantRef`. All else is the owner's `Tenant`, if at hand."""

    def __init__(self, ref, at_the_owner):
        self._at_the_owner = at_the_owner
        vars(self).update({name: getattr(ref, name) for name in _CALLS})

    def __getattr__(self, name):
        if self._at_the_owner is None:
            pytest.skip("it reaches into the owner")
        return getattr(self._at_the_owner, name)


@pytest.fixture(scope="session")
def owner_process(tmp_path_factory):
    """A router here, and a function that has another process open a tenant."""
    folder, pipes = tmp_path_factory.mktemp("owner"), {"stdin": -1, "stdout": -1, "text": True}

    def open_there(tenant_id):
        print(ACME, tenant_id, file=owner.stdin, flush=True)
        assert owner.stdout.readline()

    with (
        tenure.Router(folder) as router,
        subprocess.Popen([sys.executable, "-c", _OWNER, folder], **pipes) as owner,
    ):
        yield router, open_there


def open_tenant(request):
    if request.config.getoption("remote") == "process":
        router, open_there = request.getfixturevalue("owner_process")
        open_there(tenant_id := f"t-{next(_numbers):032x}")
        return TenantOverLink(router.tenant(ACME, tenant_id), None)
    owner = request.getfixturevalue("replica")
    owner.tenant(ACME, ALICE)  # so that it listens
    fleet = request.getfixturevalue("fleet")
    new_runtime, fleet.new_runtime = fleet.new_runtime, lambda: owner.runtime  # one clock for both
    caller = fleet.replica(address="a caller")
    fleet.new_runtime = new_runtime
    return TenantOverLink(caller.tenant(ACME, ALICE), owner.open())


def pytest_collection_modifyitems(config, items):
    if mode := config.getoption("remote"):
        items[:] = [item for item in items if _applies(item, mode)]


def _applies(item, mode):
    different = {name for names in DIFFERENCES.values() for name in names}
    if mode == "process" and "replica" in item.fixturenames:
        return False
    if (
        "tenant" not in item.fixturenames
        or {item.name, item.originalname, item.path.stem} & different
    ):
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    source = "".join(
        map(inspect.getsource, filter(inspect.isfunction, [item.function, *parameters]))
    )
    return not (_DEFINES_CODE.search(source) or _NEEDS[mode].search(source))
