"""OPS-13: each verb is cut off for good before and after every one of its store calls."""

from contextlib import suppress

import pytest

from models.defaults import KEY
from tenure import CopyDamagedError, OutcomeUnknownError, StoreMismatchError, operations
from tests.copies.support import (
    SNAPSHOT,
    UnorderedCopies,
    deaths,
    exported,
    flip,
    saved,
    serve,
    stored,
)
from tests.operations.support import IDS, NEW_KEY, lose_the_lease_store, problems
from tests.operations.test_rekey import BOTH, bases

pytestmark = pytest.mark.spec("OPS-13")

ALL = ["1A", "2B", "3C"]


@pytest.fixture(autouse=True)
def _past(fleet):
    serve(fleet, "1A", SNAPSHOT)
    serve(fleet, "2B", "3C")


def next_owner_finds(fleet, **settings):
    """The seats, or None if it is refused. The stores are put back as they were."""
    put_back, found = saved(fleet), None
    with suppress(CopyDamagedError, StoreMismatchError):
        found = serve(fleet, **settings)
    put_back()
    return found


def again(fleet, act, **settings):
    with fleet.replica(**settings) as replica:
        return act(replica)


def test_the_verbs_that_only_read(fleet, tmp_path):
    verbs = [
        lambda replica: operations.history(replica, *IDS),
        lambda replica: exported(replica, tmp_path, at="2:1"),
        lambda replica: operations.diagnose(replica, *IDS),
        problems,
    ]
    before = fleet.row(), dict(fleet.copies.objects)

    for act in verbs:
        for _ in deaths(fleet, act):
            assert (fleet.row(), fleet.copies.objects) == before
            assert not fleet.live_ledgers()


def test_rollback(fleet, tmp_path):
    def act(replica):
        operations.rollback(replica, *IDS, "2:1")

    for outcome in deaths(fleet, act):
        unknown = isinstance(outcome, OutcomeUnknownError)
        allowed = [ALL, ALL[:2]] if unknown else [ALL] if outcome else [ALL[:2]]
        assert next_owner_finds(fleet) in allowed
        again(fleet, act)
        assert serve(fleet) == ALL[:2]
        assert again(fleet, lambda replica: exported(replica, tmp_path, at="2:2")) == ALL


@pytest.mark.parametrize("trouble", ["segment", "base", "leases"])
def test_recover(fleet, trouble):
    if trouble == "leases":
        lose_the_lease_store(fleet)
    else:
        flip(fleet, {"segment": "2/segment-2", "base": "2/base"}[trouble])
    expected = ALL[:2] if trouble == "segment" else ALL
    found = again(fleet, lambda replica: operations.diagnose(replica, *IDS))

    def act(replica):
        operations.recover(replica, *IDS, accept=found)

    for outcome in deaths(fleet, act):
        assert next_owner_finds(fleet) in ([None, expected] if outcome else [expected])
        again(fleet, act)
        assert next_owner_finds(fleet) == expected


@pytest.mark.spec("OPS-10")
def test_copying_in(fleet):
    source, fleet.copies = fleet.copies, UnorderedCopies()
    lose_the_lease_store(fleet)

    def act(replica):
        operations.copy_in(replica, *IDS, source)

    for _ in deaths(fleet, act):
        if fleet.copies.objects:
            found = again(fleet, lambda replica: operations.diagnose(replica, *IDS))
            assert found.lost_through or found.saved.position == (2, 2)
        again(fleet, act)
        assert fleet.copies.objects == source.objects


@pytest.mark.slow
def test_rekey(fleet, tmp_path):
    def act(replica):
        return [each.problem for each in operations.rekey(replica)]

    for _ in deaths(fleet, act, key=BOTH):
        assert next_owner_finds(fleet, key=[KEY, NEW_KEY]) == ALL
        assert again(fleet, act, key=BOTH) == [None]
        assert len(bases(fleet)) == 2
        assert again(fleet, lambda r: exported(r, tmp_path, at="2:1"), key=NEW_KEY) == ALL[:2]


@pytest.mark.slow
def test_compact(fleet):
    def act(replica):
        replica.open().compact()

    for _ in deaths(fleet, act):
        assert again(fleet, problems) == ()
        assert again(fleet, act) is None
        kinds = [name.split("/")[1].split("-")[0] for name in stored(fleet)]
        assert kinds == ["base", "base", "snapshot", "snapshot"]
        assert serve(fleet) == ALL
