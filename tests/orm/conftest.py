import pytest

import tenure
from models.defaults import ACME, ALICE
from tests.orm.shop import create_tables


@pytest.fixture
def shop(tenant):
    """A tenant with the tables, in virtual time."""
    return create_tables(tenant)


@pytest.fixture
def real_shop(tmp_path):
    """The same on real threads."""
    with tenure.Router(tmp_path / "data") as router:
        yield create_tables(router.open_tenant(ACME, ALICE))
