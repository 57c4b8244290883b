"""Conformance checks for anybody's stores, and fakes for anybody's tests. None needs pytest."""

from tenure.testing.checking import CheckResult, ConformanceError, OnResult
from tenure.testing.copy_checks import check_copy_store
from tenure.testing.fakes import ManualRuntime, MemoryCopyStore, MemoryLeaseStore
from tenure.testing.lease_checks import check_lease_store

__all__ = [
    "CheckResult",
    "ConformanceError",
    "ManualRuntime",
    "MemoryCopyStore",
    "MemoryLeaseStore",
    "OnResult",
    "check_copy_store",
    "check_lease_store",
]
