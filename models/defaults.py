"""The ids, key and lease terms that the models and the tests use unless they say otherwise."""

ACME = "acme"
ALICE, BOB, CAROL = (f"t-{digit * 32}" for digit in "abc")
KEY = bytes(range(32))
TTL = 10
FENCE = 8
"""Seconds from a renewal until its holder stops: `TTL` less the default margin."""
