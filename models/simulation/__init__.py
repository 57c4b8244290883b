"""The whole system in virtual time: real routers, real SQLite files, and every kind of fault."""
