"""The arguments and options that several verbs share, each as a decorator."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import click

from tenure import Event, Router
from tenure.cli.failures import Failure
from tenure.cli.output import print_error
from tenure.copies.points import parse_when
from tenure.errors import TenureError
from tenure.ids import TenantKey
from tenure.ledger.setup import NO_SETUP, ConnectionSetup, Setup, cause_of
from tenure.operations.selection import TenantSelection
from tenure.owners import COMMAND_ADDRESS
from tenure.replica.migrations import Migration
from tenure.stores.urls import COPIES_FILE, LEASES_FILE, copies_beside, local_path

Verb = Callable[..., None]

DEFAULT_WAIT_S = 30
MAX_WAIT_S = 86_400

_MAX_ANSWER_CHARS = 80


class IfHeld(TypedDict):
    """What to do about another owner, as the keywords of the calls that take a lease."""

    wait: float
    request_handoff: bool


@dataclass(frozen=True, slots=True)
class StoreLocations:
    """The values of --store, --copies and --archive. Making one opens nothing."""

    store: str
    copies: str | None
    archive: str | None

    def missing_path(self) -> Path | None:
        """The file of a local store that does not exist yet, and that opening would create."""
        files = (self.store, LEASES_FILE), (self.copies, COPIES_FILE), (self.archive, COPIES_FILE)
        paths = (local_path(location, file) for location, file in files if location is not None)
        return next((path for path in paths if path and not path.exists()), None)

    def require_existing(self) -> None:
        """Fail if a local store is missing, so that a mistyped path does not create one."""
        if path := self.missing_path():
            raise Failure(f"there is no store at {path}; check --store, --copies and --archive")

    def require_copies(self) -> None:
        """Fail if the copy store or the archive is local and missing. The lease store may be."""
        path = local_path(self.copies or copies_beside(self.store), COPIES_FILE)
        if path and not path.exists():
            raise Failure(f"there are no copies at {path}; check where they are")
        path = None if self.archive is None else local_path(self.archive, COPIES_FILE)
        if path and not path.exists():
            raise Failure(f"there is no archive at {path}; check --archive")

    def new_router(
        self,
        code: ConnectionSetup,
        *,
        key: bytes | None = None,
        foreign_keys: bool = True,
        migrations: Sequence[Migration] = (),
    ) -> Router:
        # With no `retain` of its own, a command never shortens the history that a service keeps.
        return Router(
            self.store,
            copies=self.copies,
            archive=self.archive,
            key=key,
            address=COMMAND_ADDRESS,
            retain=None,
            foreign_keys=foreign_keys,
            migrations=migrations,
            setup=code.setup,
            extensions=code.extensions,
            on_event=_remark_on,
        )

    @contextmanager
    def open_router(
        self, code: ConnectionSetup = NO_SETUP, *, key: bytes | None = None
    ) -> Iterator[Router]:
        router = self.new_router(code, key=key)
        try:
            yield router
        except BaseException:
            with suppress(TenureError):
                router.close()
            raise
        try:
            router.close()
        except TenureError as error:
            # The work is acknowledged. To report a failure now would invite doing it twice.
            print_error(f"tenure: done, but the lease is left to run out: {error}")


def _remark_on(event: Event) -> None:
    """CLI-6: tell of what has a lasting effect, and yet does not show in the verb's result."""
    name = TenantKey(event.organization, event.tenant_id).name
    if event.kind == "converted":
        print_error(
            f"converted {name} from format 1 to 2; older versions of tenure can no longer open it"
        )
    elif event.kind == "checksum_mismatch":
        print_error(
            f"tenure: checksum_mismatch: the copies of {name} had missed a change, so its ledger"
            " is stored anew; run `tenure verify`, and report this as a bug"
        )


copies = click.option(
    "--copies",
    envvar="TENURE_COPIES",
    show_envvar=True,
    metavar="FOLDER|URL",
    help="Where the copies are, if not beside the leases.",
)
archive = click.option(
    "--archive",
    envvar="TENURE_ARCHIVE",
    show_envvar=True,
    metavar="FOLDER|URL",
    help="Where packs and snapshots are, if not with the other copies.",
)


def stores(verb: Verb) -> Verb:
    """Adds --store, --copies and --archive, and passes them on as `stores`."""

    @click.option(
        "--store",
        envvar="TENURE_STORE",
        show_envvar=True,
        required=True,
        metavar="FOLDER|URL",
        help="Where the leases are.",
    )
    @copies
    @archive
    @functools.wraps(verb)
    def with_stores(store: str, copies: str | None, archive: str | None, **rest: Any) -> None:
        verb(stores=StoreLocations(store, copies, archive), **rest)

    return with_stores


def application_code(verb: Verb) -> Verb:
    """Adds --setup and --extension, and passes them on, tried, as `code`."""

    @click.option(
        "--setup",
        callback=_import_setup,
        metavar="MODULE:FUNCTION",
        help="Defines the application's functions and collations.",
    )
    @click.option(
        "--extension",
        "extensions",
        multiple=True,
        metavar="PATH",
        help="A SQLite extension to load. It may be repeated.",
    )
    @functools.wraps(verb)
    def with_code(setup: Setup | None, extensions: tuple[str, ...], **rest: Any) -> None:
        verb(code=ConnectionSetup(setup, extensions), **rest)

    return with_code


def _import_setup(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    module, _, function = text.partition(":")
    if not all(map(str.isidentifier, [*module.split("."), *function.split(".")])):
        raise click.BadParameter("it must be like app.db:setup")
    # `python -m tenure` looks in the current folder by itself, but the installed command does not.
    sys.path.insert(0, os.getcwd())
    try:
        found = functools.reduce(getattr, function.split("."), importlib.import_module(module))
    except Exception as error:
        raise click.BadParameter(f"{text} cannot be imported: {cause_of(error)}") from error
    if not callable(found):
        raise click.BadParameter(f"{text} is not a function")
    return found


def tenant_ids(verb: Verb) -> Verb:
    """Adds ORGANIZATION and TENANT, and passes them on, validated, as `tenant`."""

    @click.argument("organization")
    @click.argument("tenant")
    @functools.wraps(verb)
    def with_tenant(organization: str, tenant: str, **rest: Any) -> None:
        verb(tenant=TenantKey(organization, tenant), **rest)

    return with_tenant


def optional_ids(verb: Verb) -> Verb:
    """Adds an optional ORGANIZATION and TENANT, and validates them."""

    @click.argument("organization", required=False)
    @click.argument("tenant", required=False)
    @functools.wraps(verb)
    def with_selection(organization: str | None, tenant: str | None, **rest: Any) -> None:
        TenantSelection(organization, tenant)
        verb(organization=organization, tenant=tenant, **rest)

    return with_selection


def point_in_time(name: str, **settings: Any) -> Callable[[Verb], Verb]:
    """An option that names a point in a tenant's history.

    Its form is checked before any store is opened. The verb gets it as text, because an age such as
    15m must be counted back from the router's clock.
    """

    def check(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
        if text is not None:
            parse_when(text, 0)
        return text

    help_text = "A position from `history`, a time with its zone, or an age such as 15m."
    return click.option(name, callback=check, metavar="WHEN", help=help_text, **settings)


def confirm(warning: str) -> None:
    """Print `warning`, and fail unless the user answers yes."""
    print_error(warning)
    print_error("Go on? [y/N]", end=" " if sys.stdin.isatty() else "\n")
    if sys.stdin.readline(_MAX_ANSWER_CHARS).strip().lower() not in ("y", "yes"):
        raise Failure("nothing was changed; answer y, or pass --yes")


def _check_wait(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    # click.FloatRange would let NaN through.
    if not 0 <= seconds <= MAX_WAIT_S:
        raise click.BadParameter(f"it must be 0 to {MAX_WAIT_S} seconds")
    return seconds


_wait = click.option(
    "--wait",
    type=float,
    callback=_check_wait,
    is_flag=False,
    flag_value=DEFAULT_WAIT_S,
    default=0,
    metavar="[SECONDS]",
    help=f"Wait for another owner's lease to end; {DEFAULT_WAIT_S} s if no number is given.",
)
_request_handoff = click.option(
    "--request-handoff", is_flag=True, help="Ask another owner to hand the tenant off."
)


def if_held(verb: Verb) -> Verb:
    """Adds --wait and --request-handoff, and passes them on as `if_held`."""

    @_wait
    @_request_handoff
    @functools.wraps(verb)
    def with_choices(wait: float, request_handoff: bool, **rest: Any) -> None:
        verb(if_held=IfHeld(wait=wait, request_handoff=request_handoff), **rest)

    return with_choices


yes = click.option("--yes", is_flag=True, help="Do not ask.")
at = point_in_time("--at")
as_json = click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
