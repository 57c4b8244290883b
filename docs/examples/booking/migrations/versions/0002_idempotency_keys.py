"""Remember which request made each booking."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade():
    with op.batch_alter_table("booking") as table:
        table.add_column(sa.Column("idempotency_key", sa.String))
        table.create_unique_constraint("once", ["clerk", "idempotency_key"])
