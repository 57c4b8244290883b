"""What `tenure.sqlalchemy` and `tenure.alembic` share."""
