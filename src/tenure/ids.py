"""Tenant ids, and the one place where ids become store keys and paths."""

import hmac
import re
from dataclasses import dataclass

from tenure.errors import InvalidIdError

MIN_KEY_BYTES = 32
MAX_CLAIM_BYTES = 512

_ID_BYTES = 16
_DIGEST = "sha256"
_ORGANIZATION = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_TENANT_ID = re.compile(r"t-[0-9a-f]{32}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def tenant_id(key: bytes, issuer: str, subject: str) -> str:
    """The id of the tenant that `issuer` calls `subject`. It reveals neither without `key`."""
    if not isinstance(key, bytes) or len(key) < MIN_KEY_BYTES:
        raise InvalidIdError(f"the key must be bytes, at least {MIN_KEY_BYTES} of them")
    # No claim may hold a NUL, so two different pairs of claims never give the same message.
    message = _encode("issuer", issuer) + b"\0" + _encode("subject", subject)
    return "t-" + hmac.digest(key, message, _DIGEST)[:_ID_BYTES].hex()


def _encode(role: str, claim: str) -> bytes:
    if not isinstance(claim, str) or not claim:
        raise InvalidIdError(f"the {role} must be a string that is not empty")
    if "\0" in claim:
        raise InvalidIdError(f"the {role} holds a NUL")
    if _SURROGATE.search(claim):
        raise InvalidIdError(f"the {role} holds a lone surrogate, which UTF-8 cannot encode")
    encoded = claim.encode()
    if len(encoded) > MAX_CLAIM_BYTES:
        raise InvalidIdError(f"the {role} is over {MAX_CLAIM_BYTES} bytes")
    return encoded


def organization_prefix(organization: str) -> str:
    """What every store key of this organization starts with."""
    if not isinstance(organization, str) or not _ORGANIZATION.fullmatch(organization):
        raise InvalidIdError("an organization is 1 to 63 of a-z, 0-9 and '-', with no '-' first")
    return organization + "/"


def tenant_name(organization: str, tenant_id: str) -> str:
    """The key of a tenant's lease row."""
    prefix = organization_prefix(organization)
    # The error does not quote the value, which may be a user's claim passed by mistake.
    if not isinstance(tenant_id, str) or not _TENANT_ID.fullmatch(tenant_id):
        raise InvalidIdError(
            "a tenant id is 't-' and 32 lower-case hex digits;"
            " make one with tenure.tenant_id() or `tenure id`"
        )
    return prefix + tenant_id


@dataclass(frozen=True, slots=True)
class TenantKey:
    """A validated pair of ids."""

    organization: str
    tenant_id: str

    def __post_init__(self) -> None:
        tenant_name(self.organization, self.tenant_id)

    @property
    def name(self) -> str:
        """The key of the lease row."""
        return f"{self.organization}/{self.tenant_id}"

    @property
    def prefix(self) -> str:
        """What the names of its copies start with."""
        return f"{self.name}/"

    @property
    def stem(self) -> str:
        """What the names of its local folders start with."""
        return f"{self.organization}.{self.tenant_id}."
