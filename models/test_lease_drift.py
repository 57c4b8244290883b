"""The margin that a clock's drift needs, on real-valued time.

Suppose that while a holder's clock advances by `t`, the store's advances by at most
`(1 + drift) * t + step`. Then ASSUME-3 holds if and only if

    margin >= (drift * ttl + step + 1 ms) / (1 + drift)

The millisecond is there because the store rounds its clock down, so a term can start almost that
much before its grant. Even perfect clocks need it. Times here are milliseconds.
"""

from fractions import Fraction

import pytest
import z3

from models.proving import is_satisfiable, new_solver, prove
from models.symbolic import truth
from tenure.lease import rules
from tenure.lease.rules import LeaseRecord
from tenure.lease.terms import DEFAULT_TTL_S, MIN_TTL_S, make_terms

pytestmark = pytest.mark.spec("HOLD-2")


def needed_margin(ttl, drift, step):
    return (drift * ttl + step + 1) / (1 + drift)


def overlaps(ttl, margin, sent_at, now, granted_ms, now_ms):
    """Whether the lease can be taken while its holder is inside the fence."""
    row = rules.acquire(LeaseRecord(), 0, None, granted_ms, ttl)
    deadline = rules.fence_deadline(sent_at, ttl, margin)
    return isinstance(row, LeaseRecord) and (
        rules.is_inside_fence(now, deadline) and rules.has_expired(row, now_ms)
    )


def runs(ttl, margin, drift, step, reading):
    """(what the clocks may do, whether two holders overlap), with readings of sort `reading`."""
    sent_at, granted_at, now, store_then, store_now = z3.Reals("sent granted now then store")
    granted_ms, now_ms = reading("granted_ms"), reading("now_ms")
    clocks = z3.And(
        sent_at <= granted_at,
        granted_at <= now,
        store_now - store_then <= (1 + drift) * (now - granted_at) + step,
        *(granted_ms >= 0, granted_ms <= store_then, store_then < granted_ms + 1),
        *(now_ms <= store_now, store_now < now_ms + 1),
    )
    return clocks, truth(overlaps, ttl, margin, sent_at, now, granted_ms, now_ms)


def can_overlap(ttl, margin, drift, step):
    margin, drift, step = (z3.RealVal(Fraction(x)) for x in (margin, drift, step))
    return is_satisfiable(new_solver(*runs(ttl, margin, drift, step, z3.Int)))


def test_the_formula_is_assumption_three_solved_for_the_margin():
    ttl, margin, drift, step = z3.Reals("ttl margin drift step")
    assumed = (1 + drift) * (ttl - margin) + step <= ttl - 1
    prove(assumed == (margin >= needed_margin(ttl, drift, step)), drift >= 0)


def test_that_margin_is_enough_for_every_ttl_drift_and_step():
    ttl, margin, drift, step = z3.Reals("ttl margin drift step")
    # Readings need not be whole here, which only allows more runs, and keeps this decidable.
    clocks, overlap = runs(ttl, margin, drift, step, z3.Real)
    prove(z3.Not(overlap), clocks, drift >= 0, margin >= needed_margin(ttl, drift, step))


@pytest.mark.parametrize(
    ("ttl", "drift", "step"),
    [(10_000, "0", 0), (10_000, "0.0005", 128), (100, "0.1", 0), (600_000, "0.01", 1000)],
)
def test_a_microsecond_less_is_not_enough(ttl, drift, step):
    margin = needed_margin(ttl, Fraction(drift), step)
    assert not can_overlap(ttl, margin, drift, step)
    assert can_overlap(ttl, margin - Fraction(1, 1000), drift, step)


@pytest.mark.parametrize(
    ("ttl", "drift", "step", "is_covered"),
    [
        (DEFAULT_TTL_S, "0.249", 0, True),
        (DEFAULT_TTL_S, "0.25", 0, False),
        (DEFAULT_TTL_S, "0", 1999, True),
        (DEFAULT_TTL_S, "0", 2000, False),
        (MIN_TTL_S, "0.23", 0, True),
    ],
)
def test_what_the_default_margin_covers(ttl, drift, step, is_covered):
    terms = make_terms(None, None, ttl, None)
    assert can_overlap(terms.ttl_ms(), terms.margin * 1000, drift, step) != is_covered
