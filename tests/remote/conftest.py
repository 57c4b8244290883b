"""An owner with Alice open, and a caller that reaches her over the virtual network."""

import pytest

from models.defaults import ACME, ALICE
from models.simulation.event_loop import VirtualEventLoop
from tests.fleet import book
from tests.ledger.conftest import fleet  # noqa: F401
from tests.remote.support import listening


@pytest.fixture(autouse=True)
def _not_at_time_zero(fleet):  # noqa: F811
    """Or a time could pass for a length of time."""
    fleet.sleep(64)


@pytest.fixture
def owner(fleet):  # noqa: F811
    owner = listening(fleet)
    owner.open().run(book("1A"))
    return owner


@pytest.fixture
def caller(fleet):  # noqa: F811
    return listening(fleet)


@pytest.fixture
def ref(owner, caller):
    return caller.tenant(ACME, ALICE)


@pytest.fixture
def loop(fleet):  # noqa: F811
    loop = VirtualEventLoop(fleet.world)
    yield loop
    fleet.world.settle()
    loop.close()
