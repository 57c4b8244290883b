"""What a bucket's settings, and the service that it is on, mean for the copies."""

from collections.abc import Iterator
from typing import Any

from tenure.stores.hazards import Hazard
from tenure.stores.servers.s3_client import RequestError, S3Client

# These are warnings, as the service may be set up well and no S3 request shows whether it is.
_BY_SERVER = {
    "tigris": (
        "on Tigris a global bucket, the default, or a dual-region one is only eventually consistent"
        " across regions, so a new owner elsewhere can miss acknowledged writes; make sure that"
        " this one is multi-region or single-region"
    ),
    "seaweedfs": (
        "by default SeaweedFS acknowledges a put before it is on disk, so a power cut can lose"
        " acknowledged writes; make sure that fs.configure has set -fsync for this bucket, that"
        " this version heeds it for S3 (4.18 does not), and that the filer's store syncs"
    ),
}
_ONE_ZONE = "a directory bucket lies in one zone, and the copies are lost with it"
_VERSIONS = "the bucket keeps versions, which prune and forget cannot reach; expire them"
_TWO_STEPS = (
    "the service has no conditional put, so a put looks first, and two at once can both win;"
    " tenure loses no acknowledged write by that, but give each deployment its own prefix"
)
_FOREIGN_RULE = (
    "not checked: a lifecycle rule is not in S3's form; make sure that it removes no copies"
)


def setting_hazards(client: S3Client, prefix: str, *, is_directory: bool) -> list[Hazard]:
    found: list[Hazard] = []

    def setting(method: str) -> Any:
        try:
            return client.call(method)
        except RequestError as error:
            if not error.status:
                raise
            if error.code != "NoSuchLifecycleConfiguration":
                found.append(Hazard(f"not checked: {method} gave {error.code}", voids=False))
            return {}

    if is_directory:  # it has no versions to ask about
        found.append(Hazard(_ONE_ZONE, voids=False))
    elif setting("get_bucket_versioning").get("Status"):
        found.append(Hazard(_VERSIONS, voids=False))
    for rule in setting("get_bucket_lifecycle_configuration").get("Rules", ()):
        if "Status" not in rule:  # the SDK reads one of Google's as empty
            found.append(Hazard(_FOREIGN_RULE, voids=False))
        elif _removes_copies(rule, prefix):
            found.append(
                Hazard(
                    f"the lifecycle rule {rule.get('ID')!r} expires or archives copies, which"
                    " a dormant tenant needs however old they are; exclude this prefix"
                )
            )
    return found


def service_hazards(server: str, *, looks_first: bool) -> Iterator[Hazard]:
    if looks_first:
        yield Hazard(_TWO_STEPS, voids=False)
    for name, text in _BY_SERVER.items():
        if name in server.lower():
            yield Hazard(text, voids=False)


def _removes_copies(rule: dict[str, Any], prefix: str) -> bool:
    scope = rule.get("Filter", rule)
    scope = scope.get("And", scope)
    covered = scope.get("Prefix", "")
    overlaps = covered.startswith(prefix) or prefix.startswith(covered)
    needs_tags = "Tag" in scope or "Tags" in scope  # tenure sets none
    expires = rule.get("Expiration", {}).keys() & {"Days", "Date"}
    classes = {step.get("StorageClass") for step in rule.get("Transitions", ())}
    removes = bool(expires or classes & {"GLACIER", "DEEP_ARCHIVE"})
    return rule.get("Status") == "Enabled" and overlaps and not needs_tags and removes
