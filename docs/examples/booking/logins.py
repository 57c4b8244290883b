"""A stand-in for an identity provider. `python logins.py THEATRE CLERK` prints a token.

Its tokens never expire. A real service verifies its provider's tokens here instead.
"""

import hmac
import os
import sys
from typing import NamedTuple

ISSUER = "https://login.example.com"


class Login(NamedTuple):
    theatre: str
    clerk: str


def derive_key(purpose: str) -> bytes:
    return hmac.digest(bytes.fromhex(os.environ["BOOKING_SECRET"]), purpose.encode(), "sha256")


def issue(login: Login) -> str:
    claims = ":".join(login)
    return f"{claims}:{hmac.digest(derive_key('tokens'), claims.encode(), 'sha256').hex()}"


def verify(authorization: str) -> Login | None:
    token = authorization.removeprefix("Bearer ")
    match token.split(":"):
        case [theatre, clerk, _]:
            login = Login(theatre, clerk)
            if hmac.compare_digest(token.encode(), issue(login).encode()):
                return login
    return None


if __name__ == "__main__":
    print(issue(Login(*sys.argv[1:])))
