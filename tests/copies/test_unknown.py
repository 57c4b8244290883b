"""Past the point of no return, a failure of any kind is an unknown outcome."""

import pytest

from models.defaults import ACME, ALICE
from tenure import OutcomeUnknownError, TenantLease, operations
from tenure.copies import plan
from tests.copies.support import ledger_file, serve
from tests.fleet import book

pytestmark = pytest.mark.spec("COPY-24")

IDS = ACME, ALICE


@pytest.mark.parametrize("verb", ["write", "import", "rollback", "forget"])
def test_a_lack_of_memory_never_passes_for_a_refusal(fleet, replica, tmp_path, monkeypatch, verb):
    def exhausted(*_):
        raise MemoryError

    serve(fleet, "1A", "2B")
    calls = {
        "write": lambda: replica.open().run(book("3C")),
        "import": lambda: replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True),
        "rollback": lambda: operations.rollback(replica, *IDS, (1, 1)),
        "forget": lambda: replica.forget(*IDS),
    }
    monkeypatch.setattr(TenantLease, "confirm", exhausted)
    monkeypatch.setattr(plan, "forgotten" if verb in ("write", "forget") else "garbage", exhausted)

    with pytest.raises(OutcomeUnknownError, match="run out of memory"):
        calls[verb]()
