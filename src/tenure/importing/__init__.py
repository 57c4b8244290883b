"""Builds a ledger's file from a SQLite database or a SQL script. It touches no store.

build.py has the steps. A database is copied by database.py. A script is split into statements by
scanner.py and run by script.py inside sandbox.py, and diagnosis.py explains why one failed.
Either result is checked by integrity.py.
"""

from tenure.importing.build import build_ledger

__all__ = ["build_ledger"]
