"""Broken guards of the ASGI middleware."""

from mutation.guard import Guard

_OFFERS = "tests/web/test_listener.py::"
_OWNERS = "tests/web/test_owners.py::"
_OUTCOMES = "tests/web/test_outcomes.py::"
_ONCE = _OFFERS + "test_an_offer_is_good_once_on_one_connection"

GUARDS = [
    Guard(
        "web: an offer's signature is not checked",
        "WEB-4",
        "OfferSigner.verify",
        "if not self._signer.verify(signatures, *self._next_fields(payload)):",
        "if False:",
        _OFFERS + "test_an_offer_needs_the_key_and_this_destination",
    ),
    Guard(
        "web: the signature leaves out the request and its headers",
        "WEB-4",
        "OfferSigner._next_fields",
        "self._offers, payload",
        "self._offers",
        _OFFERS + "test_no_part_of_an_offer_can_be_changed",
    ),
    Guard(
        "web: the signature leaves out the destination",
        "WEB-4",
        "OfferSigner._next_fields",
        '"offer", self._owner,',
        '"offer",',
        _OFFERS + "test_an_offer_needs_the_key_and_this_destination",
    ),
    Guard(
        "web: an offer is good twice",
        "WEB-4",
        "OfferSigner._next_fields",
        "self._offers += 1",
        "pass",
        _ONCE,
    ),
    Guard(
        "web: an offer is good on another connection",
        "WEB-4",
        "OfferSigner._next_fields",
        "self._challenge, self._offers",
        "self._offers",
        _ONCE,
    ),
    Guard(
        "web: an offer never expires",
        "WEB-4",
        "PeerListener._serve_link",
        "if offer.expires_ms <=",
        "if 1e99 <=",
        _OFFERS + "test_an_expired_offer_is_refused",
    ),
    Guard(
        "web: the front trusts whoever listens",
        "WEB-4",
        "PeerClient._handshake",
        'if self._signer.verify(proof, "greeting", owner, challenge):',
        "if True:",
        _OFFERS + "test_a_stranger_on_a_dead_owners_port_is_told_nothing",
    ),
    Guard(
        "web: the owner takes the front's word for the tenant",
        "WEB-5",
        "PeerListener._serve_offer",
        "if not await self._resolves_to(key, scope):",
        "if False:",
        _OFFERS + "test_the_owner_must_resolve_the_same_tenant",
    ),
    Guard(
        "web: a proxy from the environment is used",
        "WEB-5",
        "PeerClient._connect",
        "host=uri.host, port=uri.port, proxy=None, ",
        "",
        "tests/web/test_forwarding.py::test_proxy_settings_are_ignored",
    ),
    Guard(
        "web: no limit on the owners tried",
        "WEB-6",
        "RetryBudget.offer_timeout",
        "if len(self._epochs) >= MAX_OWNERS:",
        "if False:",
        _OWNERS + "test_a_request_follows_only_so_many_owners",
    ),
    Guard(
        "web: the owner does not wait for the go",
        "WEB-7",
        "PeerListener._serve_offer",
        "await link.read(offer.silence_s, Frame.GO)",
        "pass",
        _OFFERS + "test_an_accepted_offer_runs_only_on_the_go",
    ),
    Guard(
        "web: a request whose owner was lost is sent again",
        "WEB-7",
        "RequestDispatcher.dispatch",
        "return await self._peers.relay(target, key, receive, ResponseSender(scope, send))",
        "await self._peers.relay(target, key, receive, ResponseSender(scope, send))\n"
        "target.link.is_open or await self.dispatch(key, scope, receive, send)",
        _OWNERS + "test_a_request_is_never_sent_again_after_the_go",
    ),
    Guard(
        "web: an earlier transaction's write is forgotten",
        "WEB-9",
        "RequestTenant._track_writes",
        "if not refused and log.committed > flushed:",
        "if False:",
        _OUTCOMES + "test_503_only_if_nothing_was_applied",
    ),
    Guard(
        "web: only a new segment counts as a write",
        "WEB-9",
        "RequestTenant._track_writes",
        "flushed = log.flushed",
        "flushed = log.committed",
        _OUTCOMES + "test_a_write_that_joins_anothers_unflushed_segment_is_noticed",
    ),
    Guard(
        "web: a handoff does not wait for requests under way",
        "WEB-10",
        "RequestTracker._try_hand_off",
        "if not force:",
        "if False:",
        "tests/web/test_life.py::test_a_slow_request_finishes_and_does_not_stall_the_others",
    ),
]
