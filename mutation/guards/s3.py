"""The guards of the S3 store. Their checks need MinIO or a mock service on loopback."""

from mutation.guard import Guard

ON_MINIO = "tests/servers/test_s3.py::test_"
ON_A_MOCK = "tests/servers/test_s3_services.py::test_"
LISTING = ON_MINIO + "a_listing_that_may_not_be_whole_is_refused"

GUARDS = [
    Guard(
        "an S3 put waits for leave to send its body",
        "S3-1",
        "_send_body_at_once",
        'del request.headers["Expect"]',
        "",
        ON_MINIO + "a_put_does_not_wait_for_leave_to_send_its_body",
    ),
    Guard(
        "an S3 put has no checksum",
        "S3-1",
        "S3CopyStore._put",
        "**checksum, ",
        "",
        ON_MINIO + "an_upload_that_changes_on_the_way_is_not_stored",
    ),
    Guard(
        "an S3 listing with no token passes for the end",
        "S3-2",
        "S3CopyStore._list_keys",
        'if not page["IsTruncated"] and not token:',
        'if "NextContinuationToken" not in page:',
        LISTING + "[no_token]",
    ),
    Guard(
        "an S3 listing follows a token twice",
        "S3-2",
        "S3CopyStore._list_keys",
        " or token in tokens",
        "",
        LISTING + "[same_token]",
    ),
    Guard(
        "any reply passes for an S3 listing",
        "S3-2",
        "S3CopyStore._list_keys",
        'if "IsTruncated" not in page:',
        'if page.setdefault("IsTruncated", False) is None:',
        LISTING + "[web_page]",
    ),
    Guard(
        "an S3 listing of other names passes for an empty one",
        "S3-2",
        "S3CopyStore._list_keys",
        "if not all(key.startswith(prefix) for key in found):",
        "if False:",
        LISTING + "[strangers]",
    ),
    Guard(
        "an S3 listing may go on for ever",
        "S3-2",
        "S3CopyStore._list_keys",
        "while idle_pages < MAX_IDLE_PAGES:",
        "while True:",
        LISTING + "[endless]",
    ),
    Guard(
        "an S3 download's body is read outside its tries",
        "S3-3",
        "S3Client._make_sdk",
        '"before-parse.s3.GetObject"',
        '"never"',
        ON_MINIO + "a_download_cut_short_has_three_tries_and_is_then_an_outage",
    ),
    Guard(
        "S3 credentials are read once",
        "S3-4",
        "RotatingCredentials.replace",
        "self._read() or refused",
        "refused",
        ON_MINIO + "a_rotated_key_is_found_and_the_endpoint_stays[credentials]",
    ),
    Guard(
        "S3 credentials are read at every refusal",
        "S3-4",
        "RotatingCredentials.replace",
        " + REREAD_PAUSE_S",
        "",
        ON_MINIO + "a_refusal_that_lasts_has_credentials_read_once_a_second",
    ),
    Guard(
        "any 404 from S3 passes for a missing key",
        "S3-5",
        "_raise_unless_key_is_missing",
        'error.code != "NoSuchKey"',
        "error.status != 404",
        ON_A_MOCK + "a_missing_key_may_be_deleted_but_a_missing_bucket_is_an_error[Google]",
    ),
    Guard(
        "an S3 put with no condition does not look first",
        "S3-6",
        "S3CopyStore.put_if_absent",
        "if self.get(name) is not None:",
        "if False:",
        ON_A_MOCK + "a_put_looks_first_where_it_has_no_condition[Backblaze]",
    ),
    Guard(
        "Google is trusted with an S3 put's condition",
        "S3-6",
        "S3CopyStore._looks_first",
        " or self._client.server == _GOOGLE_SERVER",
        "",
        ON_A_MOCK + "a_put_looks_first_where_it_has_no_condition[Google]",
    ),
    Guard(
        "an S3 directory bucket lists the whole folder",
        "S3-7",
        "S3CopyStore.list",
        " if key.startswith(wanted)",
        "",
        ON_A_MOCK + "a_directory_bucket_lists_any_prefix",
    ),
]
