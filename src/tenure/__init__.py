"""One SQLite database per tenant, one writer at a time, no acknowledged write lost."""
