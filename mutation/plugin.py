"""A pytest plugin for `mutmut run`: each mutant meets its own area's tests, and no others.

Nearly every test passes through the ledger, so without this a run would take hours. Fewer tests
can only let more mutants survive.
"""

import gc
import os
from pathlib import Path

from mutation.results import STAMP, fingerprint

AREAS = {
    "tenure.ids.": ("tests/test_ids.py",),
    "tenure.lease.renewer.": ("tests/router/",),
    "tenure.lease.": ("tests/lease/",),
    "tenure.ledger.": ("tests/ledger/",),
    "tenure.copies.": ("tests/copies/",),
    "tenure.stores.": ("tests/stores/",),
    "tenure.": ("tests/router/",),
}
_HANG_S = 10


def pytest_configure(config):
    mutant = os.environ.get("MUTANT_UNDER_TEST", "")
    if mutant == "stats" and not Path(STAMP).exists():
        Path(STAMP).write_text(fingerprint(Path.cwd().parent))
    for prefix, folders in AREAS.items():
        if mutant.startswith(prefix):
            config.args = [test for test in config.args if test.startswith(folders)] or config.args
            config.option.timeout = _HANG_S
            gc.freeze()  # or each collection walks all that the parent has imported
            break
