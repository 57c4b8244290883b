"""Opens the store at a server's URL, importing only the driver that this URL needs."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from tenure.errors import UsageError
from tenure.runtime import Runtime
from tenure.stores.servers.database import Database, SqlConnection
from tenure.stores.servers.dialects import MYSQL, POSTGRESQL, StorePart
from tenure.stores.servers.sql_stores import ServerCopyStore, ServerLeaseStore
from tenure.stores.servers.url import SqlUrl, parse_sql_url

if TYPE_CHECKING:
    from tenure.stores.servers.s3 import S3CopyStore

# The defaults of the option `timeout`.
LEASE_TIMEOUT_S = 4
COPY_TIMEOUT_S = 15

DIALECTS = {"mysql": MYSQL, "postgresql": POSTGRESQL, "postgres": POSTGRESQL}


def open_sql_leases(text: str, runtime: Runtime) -> ServerLeaseStore:
    return ServerLeaseStore(_database(text, "leases", LEASE_TIMEOUT_S, runtime), runtime)


def open_sql_copies(text: str, runtime: Runtime) -> ServerCopyStore:
    return ServerCopyStore(_database(text, "copies", COPY_TIMEOUT_S, runtime), runtime)


def open_s3_copies(text: str, runtime: Runtime) -> "S3CopyStore":
    _require("boto3", extra="s3")
    from tenure.stores.servers.s3 import S3CopyStore

    return S3CopyStore(text, runtime)


def _database(text: str, part: StorePart, default_timeout_s: int, runtime: Runtime) -> Database:
    url = parse_sql_url(text, default_timeout_s)
    return Database(url, _driver(url.scheme), DIALECTS[url.scheme], part, runtime)


def _driver(scheme: str) -> Callable[[SqlUrl], SqlConnection]:
    if scheme == "mysql":
        _require("pymysql", extra="mysql")
        from tenure.stores.servers.mysql import MysqlConnection

        return MysqlConnection
    _require("psycopg", extra="postgresql")
    from tenure.stores.servers.postgresql import PostgresqlConnection

    return PostgresqlConnection


def _require(module: str, *, extra: str) -> None:
    """Import a driver, or say which extra installs it."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this store needs {module}, which cannot be imported; install tenure[{extra}]"
        ) from error
