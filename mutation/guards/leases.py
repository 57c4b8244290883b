"""Broken guards of the ids, the lease rules, the embedded store's triggers and the holder."""

from mutation.guard import Guard

_IDS = "tests/test_ids.py::"
_CONTRACTS = "models/test_lease_rules.py::"
_ACQUIRE = "tests/lease/test_acquire.py::"
_FENCE = "tests/lease/test_fence.py::"
_RELEASE = "tests/lease/test_release.py::"
_ONE_HOLDER = "models/test_lease_induction.py::test_at_most_one_holder_is_inside_its_fence"
_LOCKED_OUT = (
    "tests/lease/test_embedded.py::test_other_writers_are_locked_out_before_the_clock_is_read"
)


def _trigger(name: str, old: str, new: str, case: str) -> Guard:
    check = f"tests/lease/test_triggers.py::test_refused[{case}]"
    return Guard(f"trigger: {name}", "LEASE-8", "LEASE_SCHEMA", old, new, check)


_ID_GUARDS = [
    Guard(
        "id: no separator between the claims",
        "ID-1",
        "tenant_id",
        r' + b"\0" + ',
        " + ",
        _IDS + "test_moving_a_letter_between_the_claims_gives_another_tenant",
    ),
    Guard(
        "id: a claim may hold the separator",
        "ID-2",
        "_encode",
        r'if "\0" in claim:',
        "if False:",
        _IDS + "test_a_bad_claim_is_refused_by_role_and_not_quoted",
    ),
    Guard(
        "id: low surrogates pass",
        "ID-2",
        "_SURROGATE",
        r"[\ud800-\udfff]",
        r"[\ud800-\udbff]",
        _IDS + "test_a_lone_surrogate_is_refused",
    ),
    Guard(
        "id: truncated to the last 128 bits",
        "ID-1",
        "tenant_id",
        "[:_ID_BYTES]",
        "[-_ID_BYTES:]",
        _IDS + "test_known_answers",
    ),
    Guard(
        "id: truncated to 64 bits",
        "ID-1",
        "tenant_id",
        "[:_ID_BYTES]",
        "[:8]",
        _IDS + "test_known_answers",
    ),
    Guard(
        "id: only the start of an organization is matched",
        "ID-3",
        "organization_prefix",
        "_ORGANIZATION.fullmatch",
        "_ORGANIZATION.match",
        _IDS + "test_bad_organizations",
    ),
    Guard(
        "id: a key is built without validation",
        "ID-4",
        "TenantKey.__post_init__",
        "tenant_name(self.organization, self.tenant_id)",
        "pass",
        _IDS + "test_bad_tenant_ids_are_refused_and_not_quoted",
    ),
]

_LEASE_GUARDS = [
    Guard(
        "lease: the row is not locked between compare and set",
        "LEASE-1",
        "_BEGIN",
        '"BEGIN IMMEDIATE"',
        '"BEGIN DEFERRED"',
        _LOCKED_OUT,
    ),
    Guard(
        "lease: the clock is read before the row is locked",
        "LEASE-2",
        "SqliteLeaseStore.transact",
        "def work(db: sqlite3.Connection) -> None:",
        "early, real = self.now_ms(), decide\n"
        "decide = lambda rows, _: real(rows, early)\n"
        "\n"
        "def work(db: sqlite3.Connection) -> None:",
        _LOCKED_OUT,
    ),
    Guard(
        "lease: acquire sets without comparing",
        "LEASE-3",
        "acquire",
        "if not has_expired(lease, now_ms):\n    return Refusal.HELD",
        "",
        _ONE_HOLDER,
    ),
    Guard(
        "lease: an owner may acquire over its own live lease",
        "LEASE-3",
        "acquire",
        "if not has_expired(lease, now_ms):",
        "if not has_expired(lease, now_ms) and lease.owner != owner:",
        _CONTRACTS + "test_acquire",
    ),
    Guard(
        "lease: still live at the moment of its expiry",
        "LEASE-2",
        "has_expired",
        "lease.expires_ms <= now_ms",
        "lease.expires_ms < now_ms",
        _CONTRACTS + "test_a_lease_is_over_from_its_expiry_on",
    ),
    Guard(
        "lease: renewal after expiry",
        "LEASE-4",
        "renew",
        "return Refusal.EXPIRED",
        "pass",
        _CONTRACTS + "test_renew",
    ),
    Guard(
        "lease: forgetting after expiry",
        "LEASE-6",
        "mark_forgotten",
        "return Refusal.EXPIRED",
        "pass",
        _CONTRACTS + "test_mark_forgotten",
    ),
    Guard(
        "lease: no epoch check",
        "HOLD-8",
        "is_held_by",
        " and lease.epoch == holder.epoch",
        "",
        _ONE_HOLDER,
    ),
    Guard(
        "lease: no owner check",
        "HOLD-8",
        "is_held_by",
        "lease.owner == holder.owner and ",
        "",
        _ONE_HOLDER,
    ),
    _trigger(
        "an epoch may go back", "NOT IN (OLD.epoch, OLD.epoch + 1)", "> OLD.epoch + 1", "epoch-back"
    ),
    _trigger(
        "an epoch may skip", "NOT IN (OLD.epoch, OLD.epoch + 1)", "< OLD.epoch", "epoch-skips"
    ),
    _trigger("a first epoch may be any", "NEW.epoch IS NOT 1", "0", "first-epoch-high"),
    _trigger("an epoch may change owners", "NEW.owner IS NOT OLD.owner", "0", "second-owner"),
    _trigger("the floor may fall", "NEW.floor < OLD.floor", "0", "floor"),
    _trigger(
        "the watermark may fall",
        "< (OLD.watermark_epoch, OLD.watermark_sequence)",
        "< (OLD.watermark_epoch, 0)",
        "watermark-sequence",
    ),
    _trigger(
        "a row may be deleted", "RAISE(ABORT, 'tenure: a lease is never deleted')", "0", "delete"
    ),
    _trigger("a row may be replaced", "WHERE name = NEW.name", "WHERE 0", "replace"),
    _trigger("a row may be renamed", "NEW.name IS NOT OLD.name", "0", "rename"),
]

_SLOW_GRANT = _FENCE + "test_a_slow_grant_counts_from_before_its_request"
_SLOW_RENEWAL = _FENCE + "test_a_slow_renewal_counts_from_before_its_request"
_OVER_FIRST = _RELEASE + "test_a_holder_is_over_before_its_last_call_leaves"
_ONE_CALL = _RELEASE + "test_no_call_leaves_while_a_renewal_is_under_way"
_LOSS = _FENCE + "test_a_refused_renewal_is_a_loss_for_good"

_HOLDER_GUARDS = [
    Guard(
        "holder: the fence has no deadline",
        "HOLD-1",
        "is_inside_fence",
        "rules.is_inside_fence( lease._runtime.monotonic(), lease._deadline )",
        "bool(lease.epoch)",
        _FENCE + "test_the_fence_is_a_margin_before_the_end_of_the_term",
    ),
    Guard(
        "holder: the fence's rule has no margin",
        "HOLD-2",
        "fence_deadline",
        "sent_at + ttl - margin",
        "sent_at + ttl",
        _ONE_HOLDER,
    ),
    Guard(
        "holder: no margin on acquire",
        "HOLD-1",
        "TenantLease._request_grant",
        "self._deadline = deadline",
        "self._deadline = deadline + terms.margin",
        _SLOW_GRANT,
    ),
    Guard(
        "holder: no margin on renew",
        "HOLD-1",
        "_renew",
        "lease._deadline = deadline",
        "lease._deadline = deadline + lease._terms.margin",
        _SLOW_RENEWAL,
    ),
    Guard(
        "holder: a grant's deadline is measured after the round trip",
        "HOLD-1",
        "TenantLease._request_grant",
        "self._deadline = deadline",
        "self._deadline = self._next_deadline()",
        _SLOW_GRANT,
    ),
    Guard(
        "holder: a renewal's deadline is measured after the round trip",
        "HOLD-1",
        "_renew",
        "lease._deadline = deadline",
        "lease._deadline = lease._next_deadline()",
        _SLOW_RENEWAL,
    ),
    Guard(
        "holder: a renewal with no answer moves the fence",
        "HOLD-4",
        "_renew",
        "answers = call_store(",
        "live[0]._deadline = deadlines[0]\nanswers = call_store(",
        _FENCE + "test_with_the_store_down_a_holder_fails_closed_and_then_resumes",
    ),
    Guard(
        "holder: the release is sent before acknowledging stops",
        "HOLD-6",
        "TenantLease.release",
        "self.abandon()",
        "self._store.release(self._name, self._holder, self._watermark)\nself.abandon()",
        _OVER_FIRST,
    ),
    Guard(
        "holder: a loss is reported once and then forgotten",
        "HOLD-5",
        "TenantLease._check_not_over",
        "raise self._final_error(_MESSAGES[self._final_error])",
        "ending, self._final_error = self._final_error, None\nraise ending(_MESSAGES[ending])",
        _LOSS,
    ),
    Guard(
        "holder: a failed confirm is no loss",
        "HOLD-5",
        "TenantLease.confirm",
        "self._end(LeaseLostError)",
        "raise LeaseLostError(_MESSAGES[LeaseLostError])",
        _FENCE + "test_the_confirm_sees_what_a_frozen_clock_hides",
    ),
    Guard(
        "holder: its calls are not serialized",
        "HOLD-7",
        "TenantLease._one_at_a_time",
        "self._call_lock.run(call, STORE_WAIT_S, partial(StoreUnavailableError, why))",
        "call()",
        _ONE_CALL,
    ),
    Guard(
        "holder: a batch renews without the holder's call lock",
        "HOLD-7",
        "renew_together",
        "[lease for lease in leases if lease._call_lock.try_acquire(owner)]",
        "list(leases)",
        _ONE_CALL,
    ),
]

GUARDS = [*_ID_GUARDS, *_LEASE_GUARDS, *_HOLDER_GUARDS]
