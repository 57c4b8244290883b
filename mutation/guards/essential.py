"""What `pytest models` alone must catch, and no mutant of order makes."""

from mutation.guard import Guard

_EXPLORE = "models/test_exploration.py::test_no_interleaving_breaks_a_promise_or_leaves_the_model"
_STEPS = "models/test_steps.py"


def _greedy(what: str, old: str, new: str, scenario: str) -> Guard:
    return Guard(f"garbage is {what}", "COPY-13", "garbage", old, new, f"{_EXPLORE}[{scenario}]")


def _unconfirmed(what: str, function: str, check: str) -> Guard:
    edit = "confirmed(", "(lambda grant, step: step())("
    return Guard(f"{what} does not confirm", "COPY-12", function, *edit, check)


GUARDS = [
    _greedy("everything", "filter(is_garbage, listing)", "listing", "a prune"),
    _greedy("all of earlier epochs", "not is_named(copy)", "True", "a prune"),
    _greedy("all of this epoch and later", "return is_superseded(copy)", "return True", "a prune"),
    _greedy("all before the newest snapshot", "[0]", "[-1]", "damage and a prune"),
    _unconfirmed(
        "an open whose find_history fails", "Vault._prepare", f"{_EXPLORE}[two first opens]"
    ),
    _unconfirmed("an open whose restore fails", "Vault.open", _STEPS),
    _unconfirmed(
        "a forget that meets a mismatch", "Vault.forget", f"{_EXPLORE}[a forget and an opener]"
    ),
    _unconfirmed("a recovery that fails", "recover", _STEPS),
]
