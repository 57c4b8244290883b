"""The `migrate` verb, which brings dormant tenants up to date from a folder of SQL scripts.

All the scripts are read and checked before any store is touched (ORM-13). They then become a
router's `migrations`, so that opening a tenant is what migrates it (ORM-14).
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from tenure import Connection
from tenure.cli import options
from tenure.cli.failures import Failure, with_remedy
from tenure.cli.options import IfHeld, StoreLocations
from tenure.cli.output import TenantOutcome, counts_text, print_error, print_outcomes, print_result
from tenure.errors import (
    InvalidSourceError,
    LeaseHeldError,
    StoreUnavailableError,
    TenureError,
    UnknownTenantError,
)
from tenure.ids import TenantKey
from tenure.importing.diagnosis import check_definition
from tenure.importing.scanner import ScriptStatement, error_at, read_statements, read_text
from tenure.ledger.setup import ConnectionSetup
from tenure.ledger.statements import StatementKind, kind_of
from tenure.replica.migrations import version_problem

# After this many, the other tenants are not tried: each would wait for the same timeout.
_MAX_OUTAGES_IN_A_ROW = 3

_NUMBER = re.compile(r"[Vv]?([0-9]+)")
_NOT_IN_A_TRANSACTION = {
    StatementKind.BEGIN,
    StatementKind.COMMIT,
    StatementKind.ROLLBACK,
    StatementKind.VACUUM,
    StatementKind.VACUUM_UNSUPPORTED,
}


class MigrationScript(NamedTuple):
    """One numbered script: the name of its file, and its checked SQL."""

    name: str
    sql: str


@click.command()
@options.optional_ids
@click.option(
    "--scripts",
    "folder",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Holds 1_tables.sql, 2_prices.sql and so on.",
)
@click.option("--no-foreign-keys", "unchecked", is_flag=True, help="Do not check foreign keys.")
@options.as_json
@options.if_held
@options.application_code
@options.stores
def migrate(
    organization: str | None,
    tenant: str | None,
    folder: Path,
    unchecked: bool,
    as_json: bool,
    if_held: IfHeld,
    code: ConnectionSetup,
    stores: StoreLocations,
) -> None:
    """Bring dormant tenants up to date from numbered SQL scripts.

    It takes every tenant, those of one organization, or one. It goes on past those that are held
    or fail, names them, and can be run again.

    \b
    Example:
      tenure migrate acme --scripts ./migrations --store ./data
    """
    only = None if organization is None or tenant is None else TenantKey(organization, tenant)
    scripts = _read_scripts(folder)
    stores.require_existing()
    outcomes = []
    migrator = _Migrator(stores, scripts, not unchecked, if_held, code)
    try:
        keys = [only] if only else migrator.tenants(organization)
        for done, outcome in enumerate(migrator.migrate_all(keys), 1):
            if only and outcome.result == "gone":
                raise Failure(f"there is no tenant {only.name}; check the ids and the store")
            print_error(f"[{done}/{len(keys)}] {outcome}")
            outcomes.append(outcome)
    finally:
        migrator.close()
    _report(outcomes, as_json)


def _report(outcomes: list[TenantOutcome], as_json: bool) -> None:
    """Name the tenants that are still behind, and fail if there are any. JSON lists them all."""
    left = [outcome for outcome in outcomes if outcome.result in ("held", "failed")]
    print_outcomes(outcomes if as_json else left, as_json)
    if not as_json:
        print_result([counts_text(Counter(each.result for each in outcomes), "d") or "no tenants"])
    if left:
        raise Failure(f"{len(left)} of {len(outcomes)} held or failed; it is safe to run it again")


class _Migrator:
    """Opens tenants one by one, on a router that has the scripts as its migrations."""

    def __init__(
        self,
        stores: StoreLocations,
        scripts: list[MigrationScript],
        foreign_keys: bool,
        if_held: IfHeld,
        code: ConnectionSetup,
    ) -> None:
        self._latest = len(scripts)
        self._if_held = if_held
        self._applied: list[str] = []
        steps = [self._step(script) for script in scripts]
        self._router = stores.new_router(code, foreign_keys=foreign_keys, migrations=steps)

    def tenants(self, organization: str | None) -> list[TenantKey]:
        listed = self._router.tenants(organization)
        return [TenantKey(each.organization, each.tenant_id) for each in listed]

    def migrate_all(self, keys: list[TenantKey]) -> Iterator[TenantOutcome]:
        outages = 0
        for key in keys:
            if outages == _MAX_OUTAGES_IN_A_ROW:
                yield _outcome(key, "failed", reason="not tried, as a store does not answer")
                continue
            try:
                yield self._migrate(key)
                outages = 0
            except TenureError as error:
                yield _outcome(key, _result_of(error), reason=with_remedy(str(error)))
                outages = outages + 1 if isinstance(error, StoreUnavailableError) else 0

    def close(self) -> None:
        # A failure here loses nothing: each migration is acknowledged, and leases run out.
        with suppress(TenureError):
            self._router.close()

    def _migrate(self, key: TenantKey) -> TenantOutcome:
        self._applied.clear()
        ids = key.organization, key.tenant_id
        tenant = self._router.open_tenant(*ids, **self._if_held, create=False)
        try:
            [(version,)] = tenant.run(lambda db: db.execute("PRAGMA user_version").fetchall())
        finally:
            try:
                tenant.release()
            except TenureError:
                tenant.abandon()
        if problem := version_problem(version, self._latest):
            return _outcome(key, "failed", version, reason=problem)
        result = "migrated" if self._applied else "newer" if version > self._latest else "current"
        return _outcome(key, result, version, tuple(self._applied))

    def _step(self, script: MigrationScript) -> Callable[[Connection], None]:
        """The script as a migration that records its name when it runs, for the report."""

        def step(db: Connection) -> None:
            db.executescript(script.sql)
            self._applied.append(script.name)

        step.__name__ = script.name  # the router names a failed migration by this
        return step


def _outcome(
    key: TenantKey,
    result: str,
    version: int | None = None,
    applied: tuple[str, ...] = (),
    reason: str | None = None,
) -> TenantOutcome:
    fields = {"version": version, "applied": applied, "reason": reason}
    detail = reason or f"version {version}"
    return TenantOutcome(key.organization, key.tenant_id, result, detail, fields)


def _result_of(error: TenureError) -> str:
    if isinstance(error, LeaseHeldError):
        return "held"
    return "gone" if isinstance(error, UnknownTenantError) else "failed"


def _read_scripts(folder: Path) -> list[MigrationScript]:
    return [_read_script(path) for path in _ordered_paths(folder)]


def _ordered_paths(folder: Path) -> list[Path]:
    """The scripts by number. They must count up from 1, as a number becomes a `user_version`."""
    scripts: dict[int, Path] = {}
    others: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        number = int(found[1]) if (found := _NUMBER.match(path.name)) else 0
        if path.name.startswith(".") or path.suffix.lower() != ".sql":
            others[number] = path
        elif not number:
            raise InvalidSourceError(f"the name of {path} must start with a number, from 1")
        elif (duplicate := scripts.setdefault(number, path)) is not path:
            raise InvalidSourceError(f"{duplicate} and {path} have the same number; renumber one")
    # A numbered file that is no script is taken for an editor's backup if a script has its number.
    # Otherwise it was probably meant to run.
    for number in others.keys() - scripts.keys() - {0}:
        raise InvalidSourceError(f"{others[number]} has a number, but does not end in .sql")
    if not scripts:
        raise InvalidSourceError(f"{folder} holds no script; the first is named like 1_tables.sql")
    for expected, number in enumerate(sorted(scripts), 1):
        if number != expected:
            raise InvalidSourceError(f"script {expected} is missing before {scripts[number]}")
    return [scripts[number] for number in sorted(scripts)]


def _read_script(path: Path) -> MigrationScript:
    try:
        with path.open("rb") as file:
            return MigrationScript(
                path.name, "\n".join(map(_checked_sql, read_statements(read_text(file))))
            )
    except InvalidSourceError as error:
        raise InvalidSourceError(f"{path}: {error}") from None


def _checked_sql(statement: ScriptStatement) -> str:
    if kind_of(statement.sql) in _NOT_IN_A_TRANSACTION:
        raise error_at(
            statement.line,
            "all scripts run in one transaction, so leave out BEGIN, COMMIT, ROLLBACK and VACUUM",
        )
    check_definition(statement)
    return statement.sql
