"""The verbs that prepare a deployment: `keygen`, `id`, `schema` and `check`."""

import os
import re
import secrets
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Literal

import click

from tenure.cli import options
from tenure.cli.failures import Failure
from tenure.cli.options import StoreLocations
from tenure.cli.output import json_list, print_result, table_line
from tenure.copies.archive import WrongArchiveError, require_claim_unless_new
from tenure.copies.store import CopyStore
from tenure.errors import UsageError
from tenure.ids import MIN_KEY_BYTES, tenant_id
from tenure.lease.rules import ORIGIN, Holder
from tenure.lease.store import LeaseStore, Renewal
from tenure.runtime import Runtime
from tenure.stores import open_copy_store, open_lease_store
from tenure.stores.hazards import Inspectable
from tenure.stores.servers.dialects import StorePart
from tenure.stores.servers.opening import DIALECTS
from tenure.stores.urls import copies_beside
from tenure.testing import CheckResult, ConformanceError, check_copy_store, check_lease_store
from tenure.testing.checking import CheckRun

# Ids have a key of their own, because TENURE_KEY is rotated and an id must never change.
_ORGANIZATION_KEY = "TENURE_ORGANIZATION_KEY"

# A user's name goes into SQL that an administrator runs, so it must need no escaping.
_USER = re.compile(r"[A-Za-z0-9_.@-]{1,63}")
_PARTS: tuple[StorePart, ...] = ("leases", "copies")

# `check` times each store call this many times.
_SAMPLES = 21
_SAMPLE_BYTES = 4096
_SAMPLE_TTL_MS = 60_000

CheckStatus = Literal["ok", "failed", "warning", "time"]


@click.command()
def keygen() -> None:
    """Print a new random key, in hex.

    It serves as TENURE_KEY, which seals the copies, or as TENURE_ORGANIZATION_KEY, from which
    tenant ids are made. Use one for each, and keep both.

    \b
    Example:
      export TENURE_ORGANIZATION_KEY=$(tenure keygen)
    """
    print_result([secrets.token_hex(MIN_KEY_BYTES)])


@click.command("id")
@click.argument("issuer")
@click.argument("subject")
def id_(issuer: str, subject: str) -> None:
    """Print the id of the tenant that ISSUER calls SUBJECT.

    The key comes from TENURE_ORGANIZATION_KEY, in hex.

    \b
    Example:
      TENANT=$(tenure id https://login.example.com shop-17)
    """
    try:
        key = bytes.fromhex(os.environ.get(_ORGANIZATION_KEY, ""))
    except ValueError:
        key = b""
    if len(key) < MIN_KEY_BYTES:
        raise UsageError(
            f"set {_ORGANIZATION_KEY} to the organization's key, {2 * MIN_KEY_BYTES} or more hex"
            " digits; `tenure keygen` makes one"
        )
    print_result([tenant_id(key, issuer, subject)])


def _check_user(_context: click.Context, _option: click.Parameter, user: str | None) -> str | None:
    if user is not None and not _USER.fullmatch(user):
        raise click.BadParameter("a user is 1 to 63 letters, digits and _ . @ -")
    return user


@click.command()
@click.argument("server", type=click.Choice(list(DIALECTS)))
@click.option("--only", type=click.Choice(_PARTS), help="Leave out the other store's tables.")
@click.option("--grant", "user", metavar="USER", callback=_check_user, help="Let USER use them.")
def schema(server: str, only: StorePart | None, user: str | None) -> None:
    """Print the SQL that sets up a MySQL or PostgreSQL database.

    It is for an administrator, when tenure's own user may not create tables and triggers. It is
    safe to run again, also while replicas run, and then mends a missing or broken trigger. Nothing
    is connected to.

    On MySQL, pipe it to a client that stops at the first error. It waits 1 s at most for a table
    that is in use, as by a backup; if it times out, run it again. Whoever runs it becomes the
    triggers' definer, so that account must stay.

    \b
    Example:
      tenure schema postgresql --grant app | psql tenure
    """
    dialect = DIALECTS[server]
    parts = (only,) if only else _PARTS
    # The two stores have some statements in common, and `dict.fromkeys` drops the repeats.
    statements = [*dict.fromkeys(sql for part in parts for sql in dialect.schema[part])]
    statements += [sql for part in parts for sql in dialect.repairs[part]]
    if user:
        grants = dict.fromkeys(sql for part in parts for sql in dialect.grants[part])
        statements += [sql.format(user=user) for sql in grants]
    print_result(dialect.script(statements).splitlines())


class _CheckReport:
    """The findings of `check`: a table that is printed as it grows, or a JSON list at the end."""

    def __init__(self, as_json: bool, labels: Iterable[str]) -> None:
        self._as_json = as_json
        self._widths = 7, max(map(len, labels)), 17, 0
        self._entries: list[dict[str, object]] = []
        self._runtime = Runtime()

    def _add(self, status: CheckStatus, store: str, name: str, detail: str, **more: float) -> None:
        self._entries.append(dict(status=status, store=store, name=name, detail=detail, **more))
        if not self._as_json:
            print_result([table_line([status, store, name, detail], self._widths)])

    def add_result(self, store: str, result: CheckResult) -> None:
        status: CheckStatus = "failed" if result.problem else "ok"
        self._add(status, store, result.name, result.problem or result.promise)

    def add_claim(self, archive: CopyStore, copies: CopyStore) -> None:
        try:
            found = require_claim_unless_new(archive, copies)
        except WrongArchiveError as error:
            self._add("failed", "archive", "claim", str(error))
        else:
            self._add("ok", "archive", "claim", f"ours, id {found}" if found else "still unused")

    def add_hazards(self, store: str, binding: object) -> None:
        """Report the store's settings that put a guarantee at risk, if it can inspect them."""
        if not isinstance(binding, Inspectable):
            return
        hazards = binding.hazards()
        for hazard in hazards:
            self._add("failed" if hazard.voids else "warning", store, "settings", hazard.text)
        if not hazards:
            self._add("ok", store, "settings", "none that is known to void a guarantee")

    def add_timing(self, store: str, name: str, call: Callable[[int], object]) -> None:
        """Time `call(0)`, `call(1)` and so on, and report the median and the slowest."""
        times_ms = []
        for sample in range(_SAMPLES):
            started = self._runtime.monotonic()
            call(sample)
            times_ms.append(round(1000 * (self._runtime.monotonic() - started), 3))
        median_ms, max_ms = statistics.median(times_ms), max(times_ms)
        detail = f"median {median_ms:.2f} ms, slowest of {_SAMPLES} {max_ms:.2f} ms"
        self._add("time", store, name, detail, median_ms=median_ms, max_ms=max_ms)

    def count(self, status: CheckStatus) -> int:
        return sum(entry["status"] == status for entry in self._entries)

    def finish(self) -> None:
        totals = f"{self.count('ok')} ok, {self.count('failed')} failed"
        totals += f", {self.count('warning')} to look at"
        print_result(json_list(self._entries) if self._as_json else [totals])


@click.command()
@options.as_json
@options.stores
def check(as_json: bool, stores: StoreLocations) -> None:
    """Test the stores against what tenure needs of them.

    It runs the conformance checks, looks for settings that would void a guarantee, and times the
    calls that a commit waits for. It works under throwaway organizations, so the stores may be
    in use, and needs no key. It exits with 1 if anything failed.

    \b
    Example:
      tenure check --store ./data
    """
    locations = {"copies": stores.copies or copies_beside(stores.store), "archive": stores.archive}
    with ExitStack() as stack:
        leases = stack.enter_context(closing(open_lease_store(stores.store)))
        copy_stores = {
            label: stack.enter_context(closing(open_copy_store(location)))
            for label, location in locations.items()
            if location is not None
        }
        report = _CheckReport(as_json, ["leases", *copy_stores])
        try:
            _check_leases(leases, report)
            for label, copies in copy_stores.items():
                _check_copies(label, copies, report)
            if "archive" in copy_stores:
                report.add_claim(copy_stores["archive"], copy_stores["copies"])
        finally:
            report.finish()
    if report.count("failed"):
        raise Failure("the stores fall short; each failed line says how")


def _check_leases(leases: LeaseStore, report: _CheckReport) -> None:
    with suppress(ConformanceError):  # each failure is in the report
        check_lease_store(leases, on_result=partial(report.add_result, "leases"))
    report.add_hazards("leases", leases)
    name = CheckRun(leases, Runtime()).new_name()
    holder = Holder("tenure-check", 1)
    renewal = Renewal(name, holder, ORIGIN, _SAMPLE_TTL_MS)
    leases.acquire(name, holder.owner, None, _SAMPLE_TTL_MS)
    try:
        report.add_timing("leases", "read", lambda _: leases.read(name))
        report.add_timing("leases", "renew", lambda _: leases.renew([renewal]))
    finally:
        leases.release(name, holder, ORIGIN)


def _check_copies(label: str, copies: CopyStore, report: _CheckReport) -> None:
    with suppress(ConformanceError):
        check_copy_store(copies, on_result=partial(report.add_result, label))
    report.add_hazards(label, copies)
    stem, data = CheckRun(copies, Runtime()).new_name(), os.urandom(_SAMPLE_BYTES)
    try:
        report.add_timing(label, "put", lambda n: copies.put_if_absent(f"{stem}/{n}", data))
        report.add_timing(label, "get", lambda n: copies.get(f"{stem}/{n}"))
    finally:
        report.add_timing(label, "delete", lambda n: copies.delete(f"{stem}/{n}"))
