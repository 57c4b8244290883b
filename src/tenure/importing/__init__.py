"""From what people have, a database file or a SQL script, to a ledger's file. Knows no store."""

from tenure.importing.build import build_ledger

__all__ = ["build_ledger"]
