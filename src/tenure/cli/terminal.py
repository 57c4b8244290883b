"""All writing to the terminal. Text that a tenant chose must not be able to drive it (CLI-3)."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress

# Controls, the marks that reorder or break a line, and what no encoding can write.
_UNSAFE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def show(lines: Iterable[str]) -> None:
    """Write a result to stdout."""
    encoding = sys.stdout.encoding
    for line in lines:
        print(harmless(line).encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def tell(message: str, *, end: str = "\n") -> None:
    """Write a remark to stderr. With nobody there to read it, the work goes on."""
    with suppress(OSError):
        print(harmless(message), end=end, file=sys.stderr, flush=True)
