"""The live SQLite file and its guard: it gives pages, and knows no store."""
