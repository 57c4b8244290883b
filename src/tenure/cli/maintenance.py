"""The verbs that go through one tenant, an organization's or all: `verify`, `recover`, `rekey`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import click

from tenure import CopyStore, Router, operations
from tenure.cli import options
from tenure.cli.failures import Failure
from tenure.cli.options import IfHeld, StoreLocations, confirm
from tenure.cli.output import ProgressMeter, TenantOutcome, counts_text, print_error, print_outcomes
from tenure.copies.encoding import key_id
from tenure.errors import TenureError, UnknownTenantError
from tenure.ids import TenantKey
from tenure.lease.rules import has_expired
from tenure.ledger.setup import ConnectionSetup
from tenure.operations import Diagnosis
from tenure.router import replica_of
from tenure.stores import open_copy_store

_STILL_SERVED = (
    "A replica still serves it, from a ledger that may be whole. Before that one stops, call"
    " tenure.operations.recover on its router, and nothing is lost."
)
_STOP_FIRST = "Replicas that use another lease store on these copies must have been stopped."


def _report(outcomes: Iterable[TenantOutcome], as_json: bool) -> None:
    """Print each tenant as it is done, then the counts. Fail if any failed, or there was none."""
    counts = print_outcomes(outcomes, as_json)
    summary = counts_text(counts)
    if counts["failed"]:
        raise Failure(summary)
    if not counts:
        # Success here would hide a mistyped organization, or a lease store that was lost.
        raise Failure("there are no such tenants; check the ids and the stores")
    print_error(summary)


@click.command()
@options.optional_ids
@options.as_json
@options.application_code
@options.stores
def verify(
    organization: str | None,
    tenant: str | None,
    as_json: bool,
    code: ConnectionSetup,
    stores: StoreLocations,
) -> None:
    """Check every retained copy of one tenant, an organization's or all.

    It restores each to a scratch folder, takes no lease, and exits with 1 if it finds a fault.

    \b
    Example:
      tenure verify acme --store ./data
    """

    def outcome(each: operations.Verified) -> TenantOutcome:
        if each.problems:
            return TenantOutcome(
                each.organization, each.tenant_id, "failed", ". ".join(each.problems)
            )
        return TenantOutcome(each.organization, each.tenant_id, "ok", f"{each.objects:,} objects")

    stores.require_existing()
    with stores.open_router(code) as router, ProgressMeter("restoring") as meter:
        results = operations.verify(router, organization, tenant, progress=meter)
        _report(map(outcome, results), as_json)


@click.command()
@options.optional_ids
@options.as_json
@options.if_held
@options.stores
def rekey(
    organization: str | None,
    tenant: str | None,
    as_json: bool,
    if_held: IfHeld,
    stores: StoreLocations,
) -> None:
    """Wrap every tenant's data key under the first key in TENURE_KEY.

    Run it once all replicas have TENURE_KEY=new,old. It is safe to interrupt and to repeat. When
    it has covered every tenant and exits with 0, the old key is no longer needed.

    \b
    Example:
      TENURE_KEY="$NEW,$OLD" tenure rekey --store ./data
    """

    def outcome(each: operations.Rekeyed) -> TenantOutcome:
        result = "failed" if each.problem else "rekeyed" if each.changed else "current"
        return TenantOutcome(each.organization, each.tenant_id, result, each.problem)

    stores.require_existing()
    with stores.open_router() as router:
        _report(map(outcome, operations.rekey(router, organization, tenant, **if_held)), as_json)
        # With the keys in the wrong order every tenant is "current" too, and the user would then
        # discard the key that they need. So name the one to keep.
        first = key_id(replica_of(router).storage.keys[0])
        print_error(f"keep the FIRST key, with id {first}: these tenants need it, and no other")


@click.command()
@options.optional_ids
@click.option("--dry-run", is_flag=True, help="Only say what can be saved, and what would be lost.")
@click.option("--accept-loss", is_flag=True, help="Go on even if flushes of TENANT are lost.")
@click.option(
    "--choice",
    type=click.IntRange(1),
    metavar="NUMBER",
    help="The history to go on from, where a lost base of TENANT leaves several.",
)
@click.option("--from", "source", metavar="FOLDER|URL", help="First fetch the copies from here.")
@options.yes
@options.as_json
@options.if_held
@options.stores
def recover(
    organization: str | None,
    tenant: str | None,
    dry_run: bool,
    accept_loss: bool,
    choice: int | None,
    source: str | None,
    yes: bool,
    as_json: bool,
    if_held: IfHeld,
    stores: StoreLocations,
) -> None:
    """Make tenants open again after damage, or under a restored, new or other lease store.

    It says what can be saved and asks. It loses nothing without --accept-loss, and leaves alone
    the tenants that open.

    \b
    Example:
      tenure recover acme "$TENANT" --store ./data
    """
    if accept_loss and tenant is None:
        raise click.UsageError("a loss is accepted for one tenant at a time; name it")
    if choice and (tenant is None or source is not None or dry_run):
        raise click.UsageError("--choice needs one tenant, and neither --from nor --dry-run")
    if source is not None and (dry_run or accept_loss):
        raise click.UsageError("--from goes with neither --dry-run nor --accept-loss")
    # Only the copies must exist, since a lost lease store is one of the things to recover from.
    # That includes the archive even with --from, which leaves archived objects where they are.
    (stores if source is None else StoreLocations(source, source, stores.archive)).require_copies()
    with ExitStack() as stack:
        router = stack.enter_context(stores.open_router())
        source_copies = (
            None if source is None else stack.enter_context(closing(open_copy_store(source)))
        )
        command = _RecoverCommand(
            router, source_copies, if_held, stack.enter_context(ProgressMeter("restoring"))
        )
        if organization is not None and tenant is not None:
            tenants = [(organization, tenant)]
        else:
            tenants = operations.stored_tenants(router, organization, source=source_copies)
        if dry_run:
            _report(command.for_each(tenants, command.diagnose), as_json)
        elif tenant is not None and source_copies is None:
            _report([command.confirm_and_recover(*tenants[0], yes, accept_loss, choice)], as_json)
        else:
            if tenants and not yes:
                print_error(
                    f"This recovers those of {len(tenants):,} tenants that lose nothing by it."
                )
                confirm(_STOP_FIRST)
            _report(command.for_each(tenants, command.recover), as_json)


class _RecoverCommand(NamedTuple):
    """One run of `tenure recover`: its settings, and the steps that it can take on a tenant."""

    router: Router
    source: CopyStore | None
    if_held: IfHeld
    meter: ProgressMeter

    def for_each(
        self, tenants: list[tuple[str, str]], step: Callable[[str, str], TenantOutcome]
    ) -> Iterator[TenantOutcome]:
        """Take `step` on each tenant, and go on past those that fail."""
        for ids in tenants:
            try:
                yield step(*ids)
            except UnknownTenantError:
                continue  # these copies are the remains of a forget or a failed import
            except TenureError as error:
                yield TenantOutcome(*ids, "failed", str(error))

    def diagnose(self, organization: str, tenant: str) -> TenantOutcome:
        if found := operations.diagnose(self.router, organization, tenant, progress=self.meter):
            return TenantOutcome(organization, tenant, "failed", f"{found.problem}: {found}")
        return TenantOutcome(organization, tenant, "ok")

    def confirm_and_recover(
        self, organization: str, tenant: str, yes: bool, accept_loss: bool, choice: int | None
    ) -> TenantOutcome:
        """Say what can be saved of one tenant, and recover it if the user accepts that."""
        found = operations.diagnose(self.router, organization, tenant, progress=self.meter)
        if not found:
            return TenantOutcome(organization, tenant, "ok")
        if choice and choice <= len(found.choices):
            found = found.choices[choice - 1]
        print_error(f"{found.problem}: {found}.")
        if found.choices:
            raise Failure("nothing was changed; put the base back, or pass --choice with a number")
        if found.lost_through and self._is_served(organization, tenant):
            print_error(_STILL_SERVED)
        if found.lost_through and not accept_loss:
            raise Failure("nothing was changed; put the copies back, or pass --accept-loss")
        if not yes:
            confirm(_STOP_FIRST)
        return self.recover(organization, tenant, found)

    def _is_served(self, organization: str, tenant: str) -> bool:
        storage = replica_of(self.router).storage
        return not has_expired(
            storage.read_row(TenantKey(organization, tenant)), storage.leases.now_ms()
        )

    def recover(
        self, organization: str, tenant: str, accept: Diagnosis | None = None
    ) -> TenantOutcome:
        ids = organization, tenant
        if self.source is not None and not operations.copy_in(self.router, *ids, self.source):
            return TenantOutcome(*ids, "skipped", "this lease store has had the tenant already")
        with ProgressMeter("catching up epochs", unit="{:,}".format) as epochs:
            done = operations.recover(
                self.router,
                *ids,
                accept=accept,
                **self.if_held,
                progress=self.meter,
                epoch_progress=epochs,
            )
        if not done:
            return TenantOutcome(*ids, "ok")
        return TenantOutcome(*ids, "recovered", f"to {done.saved or 'an empty ledger'}")
