import pytest

from tenure.errors import InvalidIdError
from tenure.ids import TenantKey, organization_prefix, tenant_id, tenant_name

KEY = bytes(range(32))
TENANT = "t-0123456789abcdef0123456789abcdef"

# Made with: printf 'ISSUER\000SUBJECT' | openssl dgst -sha256 -mac HMAC -macopt hexkey:KEY
VECTORS = [
    (KEY, "https://login.example.com", "shop-17", "t-e4e5c7b69fab927caca785064e0d748d"),
    (KEY, "ab", "c", "t-6382fdbdc3b88f1739bd03a08868002d"),
    (KEY, "a", "bc", "t-2f578f806406264b7b79066b520dc81e"),
    (KEY, "a", "\u00e9", "t-c20ea539b7b5e624d875e4054057e5a9"),
    (KEY, "a", "e\u0301", "t-afda573da32ba40f7323b30aba10bfb5"),
    (KEY, "a", "\U0001f989", "t-041eff977345a97e54e7e562a0d6354f"),
    (KEY, " A", "b ", "t-a5a26a442aba0bf068e6aa8d65a06b43"),
    (bytes(range(100)), "ab", "c", "t-b0cf610b78c275fa68247ba29cc3b4fe"),
]


@pytest.fixture(params=["issuer", "subject"])
def role(request):
    return request.param


def id_with(role, claim):
    return tenant_id(KEY, **{"issuer": "i", "subject": "s", role: claim})


@pytest.mark.spec("ID-1")
@pytest.mark.parametrize(("key", "issuer", "subject", "expected"), VECTORS)
def test_known_answers(key, issuer, subject, expected):
    assert tenant_id(key, issuer, subject) == expected


@pytest.mark.spec("ID-1")
def test_moving_a_letter_between_the_claims_gives_another_tenant():
    assert tenant_id(KEY, "ab", "c") != tenant_id(KEY, "a", "bc")


@pytest.mark.spec("ID-2")
@pytest.mark.parametrize("key", [b"", b"secret".ljust(31), "secret".ljust(32), None])
def test_a_short_key_or_one_that_is_not_bytes_is_refused(key):
    with pytest.raises(InvalidIdError, match="bytes, at least 32") as refusal:
        tenant_id(key, "i", "s")
    assert "secret" not in str(refusal.value)


@pytest.mark.spec("ID-2")
@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ("", "must be a string that is not empty"),
        (None, "must be a string that is not empty"),
        (b"secret", "must be a string that is not empty"),
        ("secret\0", "holds a NUL"),
        ("\0secret", "holds a NUL"),
        ("secret".ljust(513), "is over 512 bytes"),
        ("secret" + "\u00e9" * 254, "is over 512 bytes"),
    ],
    ids=["empty", "none", "bytes", "nul-last", "nul-first", "long", "long-in-bytes"],
)
def test_a_bad_claim_is_refused_by_role_and_not_quoted(role, claim, cause):
    with pytest.raises(InvalidIdError, match=f"^the {role} {cause}$"):
        id_with(role, claim)


@pytest.mark.spec("ID-2")
@pytest.mark.parametrize("code", [0xD800, 0xDBFF, 0xDC00, 0xDFFF])
def test_a_lone_surrogate_is_refused(role, code):
    with pytest.raises(InvalidIdError, match=f"^the {role} holds a lone surrogate") as refusal:
        id_with(role, f"secret{chr(code)}")
    # An encoding error in the chain would carry the claim.
    assert refusal.value.__context__ is None


@pytest.mark.spec("ID-2")
def test_claims_just_inside_the_rules_give_distinct_ids(role):
    claims = ["x" * 512, "x" * 511 + "y", "\u00e9" * 256, "\ud7ff", "\ue000", "\x01", " "]
    assert len({id_with(role, claim) for claim in claims}) == len(claims)


@pytest.mark.spec("ID-3")
@pytest.mark.parametrize("organization", ["a", "0", "a-", "a--9", "z" * 63])
def test_good_organizations(organization):
    assert organization_prefix(organization) == f"{organization}/"
    assert tenant_name(organization, TENANT) == f"{organization}/{TENANT}"


@pytest.mark.spec("ID-3", "ID-4")
@pytest.mark.parametrize(
    "organization",
    ["", "-a", "z" * 64, "Acme", "a\n", "a/b", "..", "a_b", "a b", "\u00e9", "\u0661", b"a", None],
)
def test_bad_organizations(organization):
    for build in (tenant_name, TenantKey, lambda name, _: organization_prefix(name)):
        with pytest.raises(InvalidIdError, match="an organization is"):
            build(organization, TENANT)


@pytest.mark.spec("ID-3", "ID-4")
@pytest.mark.parametrize(
    "tenant",
    [
        TENANT[:-1],
        TENANT[2:],
        TENANT + "0",
        TENANT + "\n",
        TENANT + "/..",
        "../" + TENANT,
        TENANT[:-1] + "F",
        TENANT[:-1] + "g",
        TENANT[:-1] + "\u0661",
        TENANT.encode(),
        "alice@example.com",
        None,
    ],
)
def test_bad_tenant_ids_are_refused_and_not_quoted(tenant):
    for build in (tenant_name, TenantKey):
        with pytest.raises(InvalidIdError, match="a tenant id is") as refusal:
            build("acme", tenant)
        assert str(tenant) not in str(refusal.value)


@pytest.mark.spec("ID-4")
def test_every_name_ends_its_ids_so_that_none_starts_another():
    key = TenantKey("acme", TENANT)
    assert key.name == f"acme/{TENANT}"
    assert key.prefix == f"acme/{TENANT}/"
    assert key.stem == f"acme.{TENANT}."
