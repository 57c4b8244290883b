"""A fetch of one row and a fetch of several take different paths, and each checks the fence."""

import pytest

from models.defaults import FENCE
from tenure import FencedError

pytestmark = pytest.mark.spec("LEDGER-3")


@pytest.mark.parametrize("fetch", ["__next__", "fetchone", "fetchmany", "fetchall"])
@pytest.mark.parametrize("read_only", [False, True])
def test_each_kind_of_fetch_meets_the_fence_by_itself(replica, tenant, read_only, fetch):
    db = tenant.connect(read_only=read_only)
    rows = db.execute("select x from t")
    replica.runtime.skew += FENCE

    with pytest.raises(FencedError):
        getattr(rows, fetch)()
    db.close()
