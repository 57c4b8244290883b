import pytest

import tenure
from models.defaults import ACME, ALICE
from tests.orm.shop import furnish


@pytest.fixture
def shop(tenant):
    """A tenant with the tables, in virtual time."""
    return furnish(tenant)


@pytest.fixture
def real_shop(tmp_path):
    """The same on real threads."""
    with tenure.Router(tmp_path / "data") as router:
        yield furnish(router.open_tenant(ACME, ALICE))
