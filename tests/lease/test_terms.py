import math
import os
import re

import pytest

from tenure.errors import UsageError
from tenure.lease.terms import Terms, make_terms
from tenure.owners import this_machine

pytestmark = pytest.mark.spec("ROUTE-14")


def terms(owner="me", address=None, ttl=10, margin=None):
    return make_terms(owner, address, ttl, margin)


def test_terms_are_kept_as_given():
    assert terms("me", "http://a", 3, 1) == Terms("me", "http://a", 3, 1)


@pytest.mark.spec("HOLD-1")
def test_the_margin_is_a_fifth_unless_given():
    assert terms(ttl=2.5) == Terms("me", None, 2.5, 0.5)


@pytest.mark.spec("LEASE-9")
def test_each_owner_that_is_not_named_is_new():
    first, second = terms(owner=None).owner, terms(owner=None).owner
    assert first != second
    assert re.fullmatch(f"{this_machine()}-{os.getpid()}-[0-9a-f]{{32}}", first)


@pytest.mark.spec("HOLD-2")
@pytest.mark.parametrize(("ttl", "ttl_ms"), [(0.1, 100), (0.1001, 101), (600, 600_000)])
def test_the_term_asked_of_the_store_is_rounded_up(ttl, ttl_ms):
    assert terms(ttl=ttl).ttl_ms() == ttl_ms


@pytest.mark.parametrize("ttl", [0.099, 600.001, -1, math.nan, math.inf, True, "10", None])
def test_a_bad_ttl_is_refused(ttl):
    with pytest.raises(UsageError, match=r"^ttl must be a number of seconds from 0\.1 to 600$"):
        terms(ttl=ttl)


@pytest.mark.parametrize("margin", [0.001, 599.999])
def test_a_margin_may_be_anything_below_the_ttl(margin):
    assert terms(ttl=600, margin=margin).margin == margin


@pytest.mark.parametrize("margin", [0, 0.0009, 601, math.nan, False, "1"])
def test_a_bad_margin_is_refused(margin):
    with pytest.raises(UsageError, match=r"^margin must be a number of seconds from 0.001 to 600$"):
        terms(margin=margin)


@pytest.mark.parametrize("margin", [10, 11])
def test_a_margin_that_leaves_no_time_is_refused(margin):
    with pytest.raises(UsageError, match=r"^margin must be less than ttl"):
        terms(margin=margin)


@pytest.mark.parametrize(("name", "most"), [("owner", 255), ("address", 1024)])
def test_text_is_printable_and_bounded_in_bytes(name, most):
    for good in ("x", "x" * most, "\u00e9" * (most // 2), "a b "):
        assert getattr(terms(**{name: good}), name) == good
    for bad in ("", "x" * (most + 1), "\u00e9" * (most // 2 + 1), "a\n", "a\0", "\ud800", b"x", 7):
        with pytest.raises(UsageError, match=f"^{name} must be printable text of 1 to {most} "):
            terms(**{name: bad})
