"""What `pytest models` alone must catch, and no mutant of order makes."""

from mutation.guard import Guard

_EXPLORE = "models/test_exploration.py::test_no_interleaving_breaks_a_promise_or_leaves_the_model"
_WALKS = "models/test_simulation.py::test_seeded_walks_break_no_promise"
_BATCH_WALKS = "models/test_races.py::test_a_batch_in_any_order_credits_the_right_tenants"
_STEPS = "models/test_steps.py"


def _greedy(what: str, old: str, new: str, scenario: str) -> Guard:
    return Guard(f"garbage is {what}", "COPY-13", "garbage", old, new, f"{_EXPLORE}[{scenario}]")


def _unconfirmed(what: str, function: str, check: str) -> Guard:
    edit = ".confirming_before_errors()", " and __import__('contextlib').nullcontext()"
    return Guard(f"{what} does not confirm", "COPY-12", function, *edit, check)


def _upload_only(what: str, function: str, check: str) -> Guard:
    edit = "upload_then_confirm(", "(lambda calls, pending: calls.upload(pending) and pending)("
    return Guard(f"{what} does not confirm", "COPY-3", function, *edit, check)


GUARDS = [
    _greedy("everything", "filter(is_garbage, listing)", "listing", "a prune"),
    _greedy("all of earlier epochs", "not is_named(copy)", "True", "a prune"),
    _greedy("all of this epoch and later", "return is_superseded(copy)", "return True", "a prune"),
    _greedy("all before the newest snapshot", "[0]", "[-1]", "damage and a prune"),
    _unconfirmed(
        "an open whose search for its history fails",
        "Epoch.find_history",
        f"{_EXPLORE}[two first opens]",
    ),
    _unconfirmed("an open whose restore fails", "Epoch.restore", _STEPS),
    _unconfirmed(
        "a forget that meets a mismatch", "forget_tenant", f"{_EXPLORE}[a forget and an opener]"
    ),
    _unconfirmed("a recovery that fails", "recover", _STEPS),
    _upload_only("a log's own flush", "Log._flush_next", _WALKS),
    _upload_only("a batch", "BatchCalls.flush", _BATCH_WALKS),
    Guard(
        "a flush of either kind does not confirm",
        "COPY-3",
        "upload_then_confirm",
        "calls.confirm(pending)",
        "stored",
        _WALKS,
    ),
]
