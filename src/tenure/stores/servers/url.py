"""Parses a server's URL. No error here quotes one, as any part of a bad URL may be a password."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from tenure.errors import UsageError

MIN_TIMEOUT_S = 2
MAX_TIMEOUT_S = 60

_MAX_PORT = 65535
# Errors show the user, the host and the database, so no password may be parsed as one of those.
# No "@" may follow the host, which refuses a password with an unescaped "/" or "?". None of the
# three may hold "=", which refuses an option that follows the wrong separator.
_SQL_URL = re.compile(
    r"""(?P<scheme>[A-Za-z]+)://
        (?: (?P<user>[^:/?#=]*) (?: :(?P<password>[^/?#]*) )? @ )?
        (?: \[(?P<ipv6>[0-9A-Fa-f:.]+)\] | (?P<host>[^:/?#@=\[\]]*) ) (?: :(?P<port>[0-9]{1,5}) )?
        /(?P<database>[^/?#@=]+) (?: \?(?P<query>[^#@]*) )?""",
    re.VERBOSE,
)
_SEPARATOR = re.compile("[=?;]")
_PASSWORD = re.compile(r"password\s*=", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SqlUrl:
    """A parsed URL. Its `str` leaves out the password and the options, so errors may show it."""

    scheme: str
    user: str
    password: str = field(repr=False)
    host: str
    port: int | None
    database: str
    timeout_s: int
    options: Mapping[str, str] = field(repr=False)

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme}://{user}{host}{port}/{self.database}"

    @property
    def eviction_s(self) -> int:
        """How long the server lets a client be silent in a transaction before it disconnects it.

        This is half the timeout, so that a caller who waits for a frozen client's rows still gets
        them in time (STORE-8).
        """
        return self.timeout_s // 2


def parse_sql_url(text: str, default_timeout_s: int) -> SqlUrl:
    found = _SQL_URL.fullmatch(text)
    if not found or (found["port"] and not 0 < int(found["port"]) <= _MAX_PORT):
        raise UsageError(
            "a server's URL is scheme://user:password@host:port/database?option=value;"
            " percent-encode any of / ? # @ = % inside a part"
        )
    part = {name: _decode(value) for name, value in found.groupdict("").items() if name != "query"}
    options = parse_options(found["query"] or "")
    for name, value in (*part.items(), *options.items()):
        if not name.endswith("password") and _PASSWORD.search(value):
            raise UsageError("the URL has a password inside another part; put & between options")
    return SqlUrl(
        scheme=part["scheme"].lower(),
        user=part["user"],
        password=options.pop("password", part["password"]),
        host=part["ipv6"] or part["host"],
        port=int(part["port"]) if part["port"] else None,
        database=part["database"],
        timeout_s=take_timeout(options, default_timeout_s),
        options=options,
    )


def parse_options(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, equals, value = map(_decode, pair.partition("="))
        if not equals or name in options:
            raise UsageError("a URL's options are name=value, each given once, with & between")
        # A value that holds a separator has probably swallowed the next option. That may be a
        # password, which the driver would then quote in its error (STORE-13).
        if _SEPARATOR.search(pair.partition("=")[2]):
            raise UsageError("put & between a URL's options; percent-encode = ? ; inside a value")
        options[name] = value
    return options


def take_timeout(options: dict[str, str], default_s: int) -> int:
    """Remove the option `timeout` from `options`, and return it in seconds."""
    text = options.pop("timeout", str(default_s))
    if not re.fullmatch("[0-9]{1,2}", text) or not MIN_TIMEOUT_S <= int(text) <= MAX_TIMEOUT_S:
        raise UsageError(
            f"timeout must be a whole number of seconds from {MIN_TIMEOUT_S} to {MAX_TIMEOUT_S}"
        )
    return int(text)


def check_options(options: Collection[str], known: Collection[str]) -> None:
    """Refuse unknown options, so that a misspelt TLS option is not silently ignored."""
    if not set(options) <= set(known):
        names = ", ".join(sorted([*known, "timeout"]))
        raise UsageError(f"the URL has an unknown option; this store knows {names}")


def _decode(part: str) -> str:
    text = unquote(part, errors="surrogateescape")
    if not text.isprintable():
        raise UsageError("a part of the URL is not printable UTF-8; write a literal % as %25")
    return text
