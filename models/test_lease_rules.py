"""Each shipped rule succeeds if and only if the specification says so, with exactly its effect.

The right-hand sides are written from spec/requirements.md, as formulas. Rows, requests and clock
readings are any integers at all.
"""

from dataclasses import replace

import pytest
import z3

from models.proving import prove
from models.symbolic import equal, explore, truth, unknown, value
from tenure.lease import rules
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position, Refusal

ROW, HOLDER, REPORTED = unknown((LeaseRecord(), Holder(None, 0), ORIGIN))
OWNER, ADDRESS, NOW_MS, TTL_MS = z3.Ints("owner address now_ms ttl_ms")

LIVE = ROW.expires_ms > NOW_MS
MATCHES = z3.And(ROW.owner == HOLDER.owner, ROW.epoch == HOLDER.epoch)
STALE = z3.And(MATCHES, z3.Not(LIVE))
TERM_END = NOW_MS + TTL_MS

_IS_NEWER = z3.Or(
    REPORTED.epoch > ROW.watermark.epoch,
    z3.And(REPORTED.epoch == ROW.watermark.epoch, REPORTED.sequence > ROW.watermark.sequence),
)
RAISED = Position(*(z3.If(_IS_NEWER, *pair) for pair in zip(REPORTED, ROW.watermark, strict=True)))


def prove_contract(paths, *cases):
    """Each case is (condition, answer): the rule gives that answer exactly under that condition."""
    prove(z3.PbEq([(condition, 1) for condition, _ in cases], 1))
    for condition, answer in cases:
        if isinstance(answer, Refusal):
            gives_it = [path.condition for path in paths if path.result is answer]
        else:
            granted = [path for path in paths if not isinstance(path.result, Refusal)]
            gives_it = [z3.And(path.condition, equal(path.result, answer)) for path in granted]
        prove(z3.Or(gives_it), condition)


@pytest.mark.spec("LEASE-2")
def test_a_lease_is_over_from_its_expiry_on():
    prove(truth(rules.has_expired, ROW, NOW_MS) == z3.Not(LIVE))


@pytest.mark.spec("LEASE-3")
def test_acquire():
    granted = LeaseRecord(ROW.epoch + 1, OWNER, ADDRESS, TERM_END, ROW.floor, ROW.watermark)
    prove_contract(
        explore(rules.acquire, ROW, OWNER, ADDRESS, NOW_MS, TTL_MS),
        (LIVE, Refusal.HELD),
        (z3.Not(LIVE), granted),
    )


@pytest.mark.spec("LEASE-4")
def test_renew():
    later = z3.If(ROW.expires_ms < TERM_END, TERM_END, ROW.expires_ms)
    prove_contract(
        explore(rules.renew, ROW, HOLDER, REPORTED, NOW_MS, TTL_MS),
        (z3.Not(MATCHES), Refusal.SUPERSEDED),
        (STALE, Refusal.EXPIRED),
        (z3.And(MATCHES, LIVE), replace(ROW, expires_ms=later, watermark=RAISED)),
    )


@pytest.mark.spec("LEASE-5")
def test_release():
    prove_contract(
        explore(rules.release, ROW, HOLDER, REPORTED),
        (z3.Not(MATCHES), Refusal.SUPERSEDED),
        (MATCHES, LeaseRecord(ROW.epoch, None, None, 0, ROW.floor, RAISED)),
    )


@pytest.mark.spec("LEASE-6")
def test_mark_forgotten():
    prove_contract(
        explore(rules.mark_forgotten, ROW, HOLDER, NOW_MS),
        (z3.Not(MATCHES), Refusal.SUPERSEDED),
        (STALE, Refusal.EXPIRED),
        (z3.And(MATCHES, LIVE), replace(ROW, floor=ROW.epoch)),
    )


@pytest.mark.spec("LEASE-10")
def test_a_tenant_exists_exactly_when_its_watermark_is_above_its_floor():
    prove(truth(rules.exists, ROW) == (ROW.floor < ROW.watermark.epoch))


@pytest.mark.spec("HOLD-8")
def test_a_confirm_succeeds_exactly_when_the_row_names_the_holder():
    prove(truth(rules.is_held_by, ROW, HOLDER) == MATCHES)


@pytest.mark.spec("HOLD-1")
def test_the_fence_ends_exactly_a_margin_before_the_term():
    now, sent_at, ttl, margin = z3.Reals("now sent_at ttl margin")
    deadline = value(rules.fence_deadline, sent_at, ttl, margin)
    prove(truth(rules.is_inside_fence, now, deadline) == (now - sent_at + margin < ttl))
