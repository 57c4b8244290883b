"""What the models hand to one another: counterexamples, and traces of store calls."""

from typing import Literal, NamedTuple


class Arrow(NamedTuple):
    """One arrow of a sequence diagram. With `source == target` it is a note on that party."""

    source: str
    target: str
    text: str


class Counterexample(NamedTuple):
    """A run from the initial state that breaks `requirement` once `guard` is taken away."""

    guard: str
    requirement: str
    violation: str
    steps: list[Arrow]


class TraceEvent(NamedTuple):
    """One moment of one call. A trace lists them for one tenant, in the order they happened.

    A store call is `sent`, then `returned` or `failed`. It is `applied` at most once, which may
    be after it failed. `method` and `args` are the port's own, and `result` is the store's answer
    or exception, or None while there is none.

    A write is `("client", "acknowledge")` with `args == (epoch, a label of its own)`: `sent` from
    inside its transaction, once it has changed the ledger, and `returned` when acknowledged.
    """

    replica: str
    store: Literal["leases", "copies", "client"]
    method: str
    args: tuple
    result: object
    phase: Literal["sent", "applied", "returned", "failed"]
