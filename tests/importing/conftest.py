import sqlite3
from contextlib import ExitStack, closing
from itertools import count

import pytest

from tenure.errors import InvalidSourceError
from tenure.importing import build_ledger


@pytest.fixture
def connect():
    """Connections in autocommit mode that close with the test."""
    with ExitStack() as stack:
        yield lambda path: stack.enter_context(closing(sqlite3.connect(path, isolation_level=None)))


@pytest.fixture
def build(tmp_path, connect):
    """Imports a path, or a script given as text or bytes, and connects to the result."""
    numbers = count()

    def build(source, *, max_bytes=1 << 30, progress=lambda done, total: None):
        scratch = tmp_path / f"scratch-{next(numbers)}"
        scratch.mkdir()
        if isinstance(source, str | bytes):
            script = scratch.with_suffix(".sql")
            script.write_bytes(source.encode() if isinstance(source, str) else source)
            source = script
        target = scratch / "ledger.db"
        build_ledger(source, target, max_bytes=max_bytes, progress=progress)
        assert list(scratch.iterdir()) == [target]
        ledger = connect(target)
        assert ledger.execute("pragma journal_mode").fetchone() == ("wal",)
        return ledger

    return build


@pytest.fixture
def refusal(build):
    """The message with which a source is refused."""

    def refusal(source):
        with pytest.raises(InvalidSourceError) as caught:
            build(source)
        return str(caught.value).split(": ", 1)[1]

    return refusal
