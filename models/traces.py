"""The records that the models share: traces of store calls, and counterexamples."""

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
    """One phase of one call. A trace lists these for one tenant, in the order they happened.

    A store call is `sent`, and then `returned` or `failed`. It is `applied` at most once, which may
    be after it failed. `method` and `args` are those of the store's own method. `result` is the
    store's answer or exception, or None while there is none.

    A client's write has the store `client`, the method `acknowledge`, and `args == (epoch, label)`.
    It is `sent` from inside its transaction, once it has changed the ledger, and `returned` when it
    is acknowledged.
    """

    replica: str
    store: Literal["leases", "copies", "archive", "client"]
    method: str
    args: tuple
    result: object
    phase: Literal["sent", "applied", "returned", "failed"]
