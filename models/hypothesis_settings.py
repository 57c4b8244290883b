"""The hypothesis settings under which a test does the same on every run."""

from hypothesis import HealthCheck, settings


def quick(**changes) -> settings:
    # mutmut runs one test many times in one process, which looks like differing executors.
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.differing_executors, HealthCheck.too_slow],
        **changes,
    )
