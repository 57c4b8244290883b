"""Sealed copies of a ledger: they take pages, and know no SQL."""
