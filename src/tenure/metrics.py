"""OPS-16: a Prometheus collector for one router. It needs the extra `metrics`."""

from collections.abc import Iterator

from tenure.events import EventKind
from tenure.ids import TenantKey
from tenure.replica.replica import Replica
from tenure.router import Router, replica_of

try:
    from prometheus_client import Counter, Histogram, Metric
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("tenure.metrics needs an extra: install tenure[metrics]") from error

__all__ = ["RouterCollector"]

# From a flush to a local file, to a restore of the largest ledger.
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTERS: dict[EventKind, tuple[str, str]] = {
    "renew_failed": ("tenure_renewal_failures", "Renewals that failed, counted for each tenant"),
    "lost": ("tenure_lost_leases", "Leases that ran out or passed to another owner while open"),
    "flush_failed": ("tenure_flush_failures", "Flushes that failed, and commits with no room"),
    "snapshot_failed": ("tenure_snapshot_failures", "Snapshots, packs and prunes that failed"),
    "checksum_mismatch": ("tenure_checksum_mismatches", "Changes that a capture missed"),
}


class RouterCollector(Collector):
    """It counts from when it is made: `REGISTRY.register(RouterCollector(router))`."""

    def __init__(self, router: Router) -> None:
        self._replica = replica_of(router)
        self._recorder = _Recorder(self._replica)
        self._replica.add_watcher(self._recorder)

    def collect(self) -> Iterator[Metric]:
        handles = self._replica.handles()
        waiting = [at for handle in handles if (at := handle.log.unflushed_since()) is not None]
        age_s = self._replica.runtime.monotonic() - min(waiting) if waiting else 0
        yield GaugeMetricFamily("tenure_open_tenants", "Tenants open here", len(handles))
        yield GaugeMetricFamily(
            "tenure_oldest_unflushed_commit_age_seconds", "0 if every commit is flushed", age_s
        )
        recorder = self._recorder
        for metric in (
            recorder.commits,
            recorder.flushes,
            recorder.restores,
            *recorder.counters.values(),
        ):
            yield from metric.collect()


class _Recorder:
    """The router's `Watcher`, which keeps the counters and histograms up to date."""

    def __init__(self, replica: Replica) -> None:
        self._now = replica.runtime.monotonic
        self._acquired_at: dict[TenantKey, float] = {}
        self.commits = _times("commit", "From a segment's first local commit until it is confirmed")
        self.flushes = _times("flush", "Uploading a segment and confirming the lease")
        self.restores = _times("restore", "From acquiring a lease until the ledger is ready")
        self.counters = {kind: Counter(*told, registry=None) for kind, told in _COUNTERS.items()}

    def happened(self, kind: EventKind, key: TenantKey) -> None:
        if kind in self.counters:
            self.counters[kind].inc()
        elif kind == "acquired":
            self._acquired_at[key] = self._now()
        elif kind in ("restored", "released", "release_failed"):  # each grant meets one of these
            acquired_at = self._acquired_at.pop(key, None)
            if kind == "restored" and acquired_at is not None:
                self.restores.observe(self._now() - acquired_at)

    def flushed(self, committed_at: float, began_at: float) -> None:
        now = self._now()
        self.commits.observe(now - committed_at)
        self.flushes.observe(now - began_at)


def _times(name: str, meaning: str) -> Histogram:
    return Histogram(f"tenure_{name}_seconds", meaning, buckets=_BUCKETS_S, registry=None)
