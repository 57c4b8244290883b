"""Every error, sorted by what the caller does next. None holds a key, password, claim or row."""

from tenure.lease.rules import LeaseRecord
from tenure.owners import COMMAND_ADDRESS, describe_owner, listens, machine_of


class TenureError(Exception):
    """The base of all of tenure's errors. SQL errors stay `sqlite3`'s own."""


class UsageError(TenureError, ValueError):
    """A wrong setting, argument or call. Nothing was touched."""


class InvalidIdError(UsageError):
    """An organization, tenant id or claim is malformed. Nothing was touched."""


class InvalidSourceError(UsageError):
    """The file to import cannot be read as a ledger. Nothing was touched."""


class UnknownTenantError(TenureError):
    """The tenant does not exist. Nothing was touched."""


class TenantExistsError(TenureError):
    """An import would replace a ledger without being told to. Nothing was touched."""


class MigrationError(TenureError):
    """Migration number `step`, from 1, failed. The open was refused and the ledger is unchanged."""

    def __init__(self, step: int, how: str) -> None:
        super().__init__(step, how)
        self.step = step

    def __str__(self) -> str:
        return "migration {} {}; nothing was changed".format(*self.args)


class LeaseHeldError(TenureError):
    """Another replica owns the tenant: `record.owner` and `record.address` say which."""

    _unreachable: str | None = None

    def __init__(self, record: LeaseRecord) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        record = self.record
        where = f" at {record.address}" if record.address else ""
        its_id = f" (owner {record.owner})" if machine_of(record) else ""
        held = f"the tenant is held by {describe_owner(record)}{where}, in epoch {record.epoch}"
        held += its_id
        if record.address == COMMAND_ADDRESS:
            return f"{held}; wait for that command to end, or stop it"
        if not listens(record):
            return (
                f"{held}; it takes no calls, not even --request-handoff, so give its router"
                " listen=, or wait for the lease to end"
            )
        if self._unreachable:
            return (
                f"{held}, but {self._unreachable}; unless it is dead or frozen, give its router the"
                " same key and a listen= that this process can reach, or wait for the lease to end"
            )
        return (
            f"{held}; reach it with router.tenant(), ask for it with request_handoff=True or"
            " --request-handoff, or wait for the lease to end"
        )


def note_unreachable(error: LeaseHeldError, why: str) -> LeaseHeldError:
    """Have the error's message say why its owner could not be reached."""
    error._unreachable = why
    return error


class FencedError(TenureError):
    """The lease cannot be proved now. This transaction was not applied."""


class LeaseLostError(FencedError):
    """The lease is gone for good. This transaction was not applied; open the tenant again."""


class TenantClosedError(FencedError):
    """The handle was given up. This transaction was not applied; open the tenant again."""


class OutcomeUnknownError(TenureError):
    """Committed locally but not acknowledged. The transaction survives whole or not at all."""


class StoreUnavailableError(TenureError):
    """A store did not answer. This transaction was not applied."""


class BusyError(TenureError):
    """A wait reached its limit. This transaction was not applied."""


class TimeLimitError(BusyError):
    """The call reached its `timeout`. This transaction was not applied."""


class LimitError(TenureError):
    """A size limit was reached, or the disk is full. This transaction was not applied."""


class CopyDamagedError(TenureError):
    """A needed copy is missing or damaged. The open was refused and no copy changed."""


class StoreMismatchError(TenureError):
    """The stores do not belong together. The open was refused and no copy changed."""


class WrongKeyError(TenureError):
    """No key given unwraps this tenant. The open was refused and no copy changed."""
