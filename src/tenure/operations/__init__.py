"""What an operator does to tenants, through a `Router`. docs/runbook.md says when to use which."""

from tenure.operations.looking import History, history, locate
from tenure.operations.past import Period
from tenure.operations.recovery import Diagnosis, copy_in, diagnose, recover, stored_tenants
from tenure.operations.rekeying import Rekeyed, rekey
from tenure.operations.reverting import Rollback, rollback
from tenure.operations.verifying import Verified, verify
from tenure.operations.when import Point

__all__ = [
    "Diagnosis",
    "History",
    "Period",
    "Point",
    "Rekeyed",
    "Rollback",
    "Verified",
    "copy_in",
    "diagnose",
    "history",
    "locate",
    "recover",
    "rekey",
    "rollback",
    "stored_tenants",
    "verify",
]
